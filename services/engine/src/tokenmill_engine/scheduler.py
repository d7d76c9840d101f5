"""What runs next.

There is no prefill or decode phase, only requests with tokens that are not yet computed and one
budget to spend on them. The scheduler has no sockets, clock or tensors.

Steps run in the order in which they are planned, and each stores a layer's keys before it attends.
So a block can be shared as soon as its tokens are planned, and reused as soon as it is released.
In a pipeline that holds for each layer, since every stage takes the steps in that order.
"""

import bisect
from collections import deque

from tokenmill_config import Config
from tokenmill_engine.adapter_slots import AdapterSlots
from tokenmill_engine.cache.block_pool import BlockPool
from tokenmill_engine.request import Request
from tokenmill_protocol.messages import (
    Admission,
    Chunk,
    ChunkResult,
    Finish,
    Generate,
    ModelFacts,
    Output,
    Step,
    StepResult,
)


class Scheduler:
    def __init__(self, config: Config, model: ModelFacts) -> None:
        self._budget = model.max_step_tokens
        # Every running request can then take a token in every step.
        self._max_running = min(config.scheduler.max_num_seqs, self._budget)
        self._stages = config.parallel.pipeline_parallel_size
        self._max_in_flight = self._stages + config.scheduler.async_scheduling
        self._chunked = config.scheduler.enable_chunked_prefill
        # A step lasts as long as its tokens make it, and streams get one token from each. So
        # beside streams prompts are read in smaller chunks, unless the operator chose the budget.
        paced = self._chunked and config.scheduler.max_num_batched_tokens is None
        self._beside_streams = -(-self._budget // 4) if paced else self._budget
        self._by_priority = config.scheduler.scheduling_policy == "priority"
        self._caching = config.cache.enable_prefix_caching
        self._block_size = model.block_size
        self._longest_draft = config.scheduler.longest_draft

        self.pool = BlockPool(model.num_blocks)
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        self.preemptions = self.prefix_queries = self.prefix_hits = 0
        self._requests: dict[int, Request] = {}
        self._in_flight: deque[Step] = deque()
        self._released: list[int] = []
        self._slots = AdapterSlots(model.lora.slots if model.lora else 0)
        self._newest_id = 0

    def add(self, id: int, generate: Generate) -> None:
        """Queue a request that passed `check_request`. Ids must rise in the order of arrival."""
        priority = generate.priority if self._by_priority else 0
        self._requests[id] = Request(id, generate, priority, self._block_size)
        bisect.insort(self.waiting, self._requests[id])
        self._newest_id = max(self._newest_id, id)

    def remove(self, id: int) -> None:
        request = self._requests.pop(id)
        if request.blocks:
            self._evict(request)
        else:
            del self.waiting[bisect.bisect_left(self.waiting, request)]

    def plan(self) -> Step | None:
        """The next step, or None if there is none until a result is applied or a request added."""
        if len(self._in_flight) == self._max_in_flight:
            return None
        preemptions = self.preemptions
        resting = self._resting()
        new_blocks = self._grow_running(resting)
        if new_blocks is None:
            return None

        counts: dict[Request, int] = {}
        left = self._budget

        def spend(request: Request, limit: int) -> None:
            nonlocal left
            if request not in resting and (count := min(request.uncomputed, limit, left)):
                left -= count
                counts[request] = counts.get(request, 0) + count
                request.computed += count
                self._publish(request)

        # Streams first. Each prompt then gets at most half of the rest before those behind it have
        # had a turn, so that a long one does not stall a short one.
        streams = [request for request in self.running if request.uncomputed == 1]
        for request in streams:
            spend(request, 1)
        if streams:
            left = min(left, max(self._beside_streams, len(streams)))
        share = (left + 1) // 2 if self._chunked else left
        for request in self.running:
            spend(request, share)
        admitted, passed, slot_wanted = [], 0, False
        while left and self.preemptions == preemptions and passed < len(self.waiting):
            request = self.waiting[passed]
            if len(self.running) + passed >= self._max_running:
                break
            if request.adapter and not self._gets_slot(request, overtaking=slot_wanted):
                passed, slot_wanted = passed + 1, True
                continue
            cached = self.pool.find(request.reusable_hashes()) if self._caching else []
            if self._being_computed(request, len(cached)):
                passed += 1
            elif admission := self._admit(request, cached, left):
                del self.waiting[passed]
                admitted.append(admission)
                spend(request, share)
            else:
                break  # Nobody overtakes a request that waits for room, or it could wait forever.
        for request in self.running:
            spend(request, left)

        if not counts and not self._released:
            return None
        if left:  # No prompt was cut short, so guesses may have all the rest.
            left = self._budget - sum(counts.values())
        chunks = []
        for request, count in counts.items():
            chunks.append(self._chunk(request, count, new_blocks.get(request, []), left))
            left -= chunks[-1].draft
        step = Step(self._released, admitted, chunks, self._slots.take_placed())
        self._released = []
        self._in_flight.append(step)
        return step

    def apply(self, result: StepResult) -> list[Output]:
        """Take in the result of the oldest step in flight."""
        outputs = []
        for chunk, outcome in zip(self._in_flight.popleft().chunks, result.chunks, strict=True):
            request = self._requests.get(chunk.id)
            if request and (output := self._advance(request, chunk, outcome)):
                outputs.append(output)
                if output.finish:
                    self.remove(request.id)
        return outputs

    def _resting(self) -> set[Request]:
        """The streams that sit this step out, so that each stage of a pipeline has its share."""
        if self._stages == 1:
            return set()
        # The first stage would stand idle until the last had drawn their tokens.
        drawing = [request for request in self.running if request.drawing]
        ready = [r for r in self.running if not r.drawing and r.uncomputed == 1]
        share = -(-(len(drawing) + len(ready)) // self._stages)
        return {*drawing, *ready[share:]}

    def _grow_running(self, resting: set[Request]) -> dict[Request, list[int]] | None:
        """Give a block to each request whose next token needs one. None if that has to wait."""
        size = self._block_size
        full = [r for r in self.running if r.computed + r.uncomputed > len(r.blocks) * size]
        full = [request for request in full if request not in resting]
        while len(full) > self.pool.free:
            # Steps in flight may yet finish requests, and a preempted request must know its tokens.
            if self._in_flight:
                return None
            victim = self.running[-1]
            self._evict(victim)
            bisect.insort(self.waiting, victim)
            self.preemptions += 1
            if victim in full:
                full.remove(victim)
        blocks = self.pool.acquire(len(full)) or []
        for request, block in zip(full, blocks, strict=True):
            request.blocks.append(block)
        return {request: request.blocks[-1:] for request in full}

    def _gets_slot(self, request: Request, *, overtaking: bool) -> bool:
        return self._slots.has_room(request.adapter) and (
            not overtaking or self._slots.may_overtake(request.adapter, request.id)
        )

    def _being_computed(self, request: Request, cached: int) -> bool:
        """Whether a running request is about to publish the next block that this one needs."""
        wanted = request.reusable_hashes()[cached : cached + 1] if self._caching else []
        return bool(wanted) and any(
            other.published <= cached and other.block_hashes()[cached : cached + 1] == wanted
            for other in self.running
        )

    def _admit(self, request: Request, cached: list[int], budget: int) -> Admission | None:
        computed = len(cached) * self._block_size
        if not self._chunked and len(request.tokens) - computed > budget:
            return None
        # Blocks for all of its tokens at once: half a prompt would only be preempted later.
        needed = -(-len(request.tokens) // self._block_size)
        blocks = self.pool.acquire(needed - len(cached), cached)
        if blocks is None:
            return None
        request.blocks, request.published, request.computed = blocks, len(cached), computed
        if request.adapter:
            request.slot = self._slots.acquire(request.adapter, self._newest_id)
        bisect.insort(self.running, request)
        if request.cached_tokens is None:
            request.cached_tokens = min(computed, request.prompt_len)
            if self._caching:
                self.prefix_queries += request.prompt_len
                self.prefix_hits += request.cached_tokens
        return Admission(
            request.id,
            request.tokens.copy(),
            request.prompt_len,
            request.sampling,
            blocks.copy(),
            len(request.prompt_logprobs),
        )

    def _chunk(self, request: Request, count: int, new_blocks: list[int], spare: int) -> Chunk:
        start, draft = request.computed - count, 0
        sample = request.uncomputed == 0 and request.computed < request.max_len
        if sample and self._longest_draft:
            draft = self._allow_draft(request, new_blocks, spare)
        # Planned as if every guess were right. The result takes back those that were not.
        request.computed += draft
        request.drawing += sample + draft
        return Chunk(request.id, start, count, sample, new_blocks, draft, request.slot)

    def _allow_draft(self, request: Request, new_blocks: list[int], spare: int) -> int:
        """Guesses get only the tokens and the blocks that nothing else wants."""
        size, computed = self._block_size, request.computed
        draft = min(self._longest_draft, spare, request.max_len - computed - 1)
        # Twice over, since a draft model writes its next guesses as soon as these are checked.
        wanted = -(-min(computed + 2 * draft, request.max_len) // size) - len(request.blocks)
        if wanted > 0 and self.pool.free - wanted >= len(self.running):
            blocks = self.pool.acquire(wanted) or []
            request.blocks += blocks
            new_blocks += blocks
        return min(draft, len(request.blocks) * size - computed)

    def _advance(self, request: Request, chunk: Chunk, outcome: ChunkResult) -> Output | None:
        index = len(request.tokens) - request.prompt_len
        if outcome.failure:
            return Output(request.id, index, [], outcome.failure, error=outcome.error)
        request.prompt_logprobs += outcome.prompt_logprobs
        if chunk.sample:
            request.drawing -= 1 + chunk.draft
            request.computed -= 1 + chunk.draft - len(outcome.tokens)
            if not outcome.tokens:
                return None
            request.tokens += outcome.tokens
            self._publish(request)
        elif chunk.start + chunk.count < request.max_len:
            return None

        finish: Finish | None = None
        if request.stop_tokens.intersection(outcome.tokens):
            finish = "stop"
        elif len(request.tokens) == request.max_len:
            finish = "length"
        scored = request.sampling.prompt_logprobs is not None and not request.answered
        request.answered = True
        return Output(
            request.id,
            index,
            outcome.tokens,
            finish,
            outcome.logprobs,
            request.prompt_logprobs if scored else None,
            request.cached_tokens or 0,
            drafted=outcome.drafted,
        )

    def _publish(self, request: Request) -> None:
        full = min(request.computed, len(request.tokens)) // self._block_size
        if self._caching and full > request.published:
            hashes = request.block_hashes()
            for index in range(request.published, full):
                self.pool.publish(request.blocks[index], hashes[index])
            request.published = full

    def _evict(self, request: Request) -> None:
        del self.running[bisect.bisect_left(self.running, request)]
        self.pool.release(request.blocks)
        if request.adapter:
            self._slots.release(request.adapter)
        request.blocks, request.computed = [], 0
        self._released.append(request.id)
