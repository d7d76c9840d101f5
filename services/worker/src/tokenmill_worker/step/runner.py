"""Running a step: one forward pass, then logits for only the rows that need them.

Which rows those are follows from the step alone, because with several ranks every `Follower` must
ask for the same logits in the same order.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import Generic, Literal

from tokenmill_protocol.messages import ChunkResult, Logprobs, Step, StepResult
from tokenmill_worker.lora.adapters import Adapters
from tokenmill_worker.ops.interface import (
    NOT_FINITE,
    NOTHING_ALLOWED,
    Batch,
    Drawing,
    Ints,
    Ops,
    Tensor,
)
from tokenmill_worker.sampling.grammar import GrammarError, Grammars
from tokenmill_worker.sampling.sampler import Sampler
from tokenmill_worker.speculation.speculator import Speculator, Stream
from tokenmill_worker.step.sequences import (
    Held,
    Outcome,
    Span,
    draw_groups,
    lay_out,
    logit_slices,
    release_and_admit,
)

# How long a step waits for a grammar: briefly, unless it has nothing else to deliver.
_GRAMMAR_WAIT_SECONDS = 0.002
_IDLE_GRAMMAR_WAIT_SECONDS = 0.05

_NOT_FINITE = (
    "The model's logits for this request are not finite. If it runs in float16, which overflows at "
    "65504, serve it with --dtype bfloat16."
)
_NOTHING_ALLOWED = (
    "No token is left to draw: allowed_token_ids, bad_words, min_tokens and the structured output "
    "together rule out every one."
)


@dataclass(eq=False)
class _Job:
    """A chunk's rows in the batch, and what comes of them."""

    sampler: Sampler
    span: Span
    late: bool = False
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    failure: Literal["invalid", "error"] | None = None
    error: str | None = None

    def fail(self, failure: Literal["invalid", "error"], error: str) -> None:
        # After a right guess, the tokens so far go out first. The next step meets the same failure.
        if not self.tokens:
            self.failure, self.error = failure, error

    def guessed_right(self, drawn: int) -> bool:
        """Whether the row after that of the last of `drawn` tokens is one to draw from."""
        if len(self.tokens) != drawn or self.tokens != self.span.draft[:drawn]:
            return False
        return self.tokens[-1] not in self.sampler.sampling.stop_token_ids

    def result(self) -> ChunkResult:
        outcome = self.tokens, self.logprobs, self.prompt_logprobs, self.failure, self.error
        return ChunkResult(*outcome, drafted=len(self.span.draft))


@dataclass
class _Running(Generic[Tensor]):
    """A step whose forward pass has been launched."""

    jobs: list[_Job]
    hidden: Tensor | None
    drawings: list[tuple[Sequence[_Job], Drawing]] = field(default_factory=list)

    def busy(self) -> bool:
        return bool(self.drawings) and not self.drawings[-1][1].done()


class Runner(Generic[Tensor]):
    """The rank that draws the tokens. It tells `announce` each step's tokens and next drafts."""

    def __init__(
        self,
        ops: Ops[Tensor],
        forward: Callable[[Batch[Ints]], Tensor],
        logits: Callable[[Tensor], Tensor],
        vocab_size: int,
        grammars: Grammars,
        speculator: Speculator | None = None,
        announce: Callable[[list[Outcome]], None] | None = None,
        adapters: Adapters[Tensor] | None = None,
        fill_cache: Callable[[Batch[Ints]], Tensor] | None = None,
    ) -> None:
        self.adapters = adapters
        self._ops = ops
        self._forward = forward
        self._fill_cache = fill_cache or forward
        self._logits = logits
        self._vocab_size = vocab_size
        self._grammars = grammars
        self._speculator = speculator
        self._announce = announce
        self._held: dict[int, Held] = {}
        self._samplers: dict[int, Sampler] = {}

    def run(self, step: Step) -> StepResult:
        running = self._launch(step, None)
        self._draw(running)
        return self._finish(running)

    def run_ahead(self, step: Step, poll: Callable[[], Step | None]) -> Iterator[StepResult]:
        """Run `step`, and each that `poll` gives while the device is busy with the one before.

        Only the forward pass goes ahead, so every draw still knows all the tokens before it.
        """
        running: _Running[Tensor] | None = self._launch(step, None)
        while running:
            self._draw(running)
            following = None
            while following is None and running.busy():
                following = poll()
            if following and self.adapters and self.adapters.needs_tokens(following):
                yield self._finish(running)
                running = self._launch(following, None)
                continue
            ahead = self._launch(following, running) if following else None
            yield self._finish(running)
            running = ahead

    def _launch(self, step: Step, before: _Running[Tensor] | None) -> _Running[Tensor]:
        release_and_admit(step, self._held)
        for released in step.released:
            del self._samplers[released]
            if self._speculator:
                self._speculator.release(released)
        for new in step.admitted:
            # It shares one list of tokens with the held sequence, and extends it.
            self._samplers[new.id] = Sampler(
                new.sampling, new.tokens, new.prompt_len, self._vocab_size, self._grammars
            )
        if not step.chunks:
            return _Running([], None)

        awaited = [
            (job.sampler.tokens, stand_in)
            for jobs, drawing in (before.drawings if before else ())
            for job, stand_in in zip(jobs, drawing.stand_ins, strict=True)
        ]
        for tokens, stand_in in awaited:
            tokens.append(stand_in)
        batch, spans = lay_out(step.chunks, self._held)
        for tokens, _ in awaited:
            tokens.pop()
        jobs = [_Job(self._samplers[span.chunk.id], span) for span in spans]
        if self.adapters:
            self.adapters.prepare(step, batch, spans)
        outputs = any(span.chunk.sample or span.scored_rows for span in spans)
        return _Running(jobs, (self._forward if outputs else self._fill_cache)(batch))

    def _draw(self, running: _Running[Tensor]) -> None:
        hidden, running.hidden = running.hidden, None
        if hidden is None:
            return
        for job in running.jobs:
            if job.span.scored_rows:
                self._score_prompt(hidden, job)
        sampling = [job for job in running.jobs if job.span.chunk.sample]
        self._wait_for_grammars(sampling, len(running.jobs))
        rest = iter(sampling)
        for group in draw_groups([job.span for job in sampling], self._ops.logit_rows):
            self._sample(running, hidden, list(itertools.islice(rest, len(group))))

    def _finish(self, running: _Running[Tensor]) -> StepResult:
        for jobs, drawing in running.drawings:
            _accept(jobs, drawing.tokens())
        sampled = [(job.span.chunk, job) for job in running.jobs if job.span.chunk.sample]
        if self._speculator and sampled:
            self._speculator.guess(
                [
                    Stream(c.id, self._held[c.id], job.sampler.sampling, c.draft)
                    for c, job in sampled
                ]
            )
        if self._announce and running.jobs:
            self._announce([Outcome(job.tokens, self._held[c.id].draft) for c, job in sampled])
        return StepResult([job.result() for job in running.jobs])

    def _score_prompt(self, hidden: Tensor, job: _Job) -> None:
        span, top = job.span, job.sampler.sampling.prompt_logprobs or 0
        most = self._ops.logit_rows
        slices = logit_slices(span.scored_rows, most), logit_slices(span.scored_tokens, most)
        for rows, following in zip(*slices, strict=True):
            logits = self._logits_of(hidden, list(rows))
            for score in self._ops.score(logits, following, top):
                if score is None:
                    job.fail("error", _NOT_FINITE)
                else:
                    job.prompt_logprobs.append(score)

    def _logits_of(self, hidden: Tensor, rows: list[int]) -> Tensor:
        if self.adapters:
            self.adapters.prepare_logits(rows)
        return self._logits(self._ops.take(hidden, rows))

    def use_idle_time(self, wait_for_work: Callable[[int], object]) -> None:
        if not self._held:
            self._grammars.index_if_idle(wait_for_work)

    def _wait_for_grammars(self, sampling: list[_Job], chunks: int) -> None:
        grammars = [grammar for job in sampling if (grammar := job.sampler.grammar)]
        if not grammars:
            return
        if len(grammars) == chunks:
            futures.wait(grammars, _IDLE_GRAMMAR_WAIT_SECONDS, futures.FIRST_COMPLETED)
        late = futures.wait(grammars, _GRAMMAR_WAIT_SECONDS).not_done
        for job in sampling:
            grammar = job.sampler.grammar
            if grammar in late:
                job.late = True
            elif grammar and (error := grammar.exception()):
                if not isinstance(error, GrammarError):
                    raise error
                job.fail("invalid", f"The structured output cannot be enforced: {error}")

    def _sample(self, running: _Running[Tensor], hidden: Tensor, group: Sequence[_Job]) -> None:
        """Draws each job's tokens in turn, as plain steps would, for as long as its draft holds."""
        rows = [row for job in group for row in job.span.draw_rows]
        all_logits = self._logits_of(hidden, rows)
        starts = itertools.accumulate((len(job.span.draw_rows) for job in group), initial=0)
        firsts = dict(zip(group, starts, strict=False))
        jobs, drawn = [job for job in group if not job.late and not job.failure], 0
        while jobs:
            logits = all_logits
            if len(jobs) < len(rows):
                logits = self._ops.take(logits, [firsts[job] + drawn for job in jobs])
            drawing = self._ops.sample(logits, [job.sampler.next_draw() for job in jobs])
            tops = {job.sampler.sampling.logprobs for job in jobs}
            # Only scoring and guessing need the tokens at once.
            if tops == {None} and not self._speculator:
                running.drawings.append((jobs, drawing))
                return
            _accept(jobs, drawing.tokens())
            drawn += 1
            for top in tops:
                if top is not None:
                    self._score_drawn(logits, jobs, top, drawn)
            jobs = _with_grammar_ready([job for job in jobs if job.guessed_right(drawn)])

    def _score_drawn(self, logits: Tensor, jobs: Sequence[_Job], top: int, drawn: int) -> None:
        rows = [
            row
            for row, job in enumerate(jobs)
            if len(job.tokens) == drawn and job.sampler.sampling.logprobs == top
        ]
        if rows:
            tokens = [jobs[row].tokens[-1] for row in rows]
            scores = self._ops.score(self._ops.take(logits, rows), tokens, top)
            for row, score in zip(rows, scores, strict=True):
                jobs[row].logprobs = [*(jobs[row].logprobs or ()), *([score] if score else ())]


def _with_grammar_ready(jobs: list[_Job]) -> list[_Job]:
    if grammars := [grammar for job in jobs if (grammar := job.sampler.grammar)]:
        futures.wait(grammars, _GRAMMAR_WAIT_SECONDS)
    return [j for j in jobs if not (g := j.sampler.grammar) or (g.done() and not g.exception())]


def _accept(jobs: Sequence[_Job], tokens: Sequence[int]) -> None:
    for job, token in zip(jobs, tokens, strict=True):
        if token == NOT_FINITE:
            job.fail("error", _NOT_FINITE)
        elif token == NOTHING_ALLOWED:
            job.fail("invalid", _NOTHING_ALLOWED)
        else:
            job.sampler.accept(token)
            job.tokens.append(token)
