"""Which tokens end an answer, and models whose tokenizer has an older layout."""

import io
import json
import shutil

import pytest
import sentencepiece
import transformers

from tests.support.tiny_llama import save_tiny_llama

GREEDY = {"temperature": 0, "max_tokens": 12}

pytestmark = pytest.mark.slow


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def complete(server, **fields):
    reply = server.client.completions.create(
        model=server.model, prompt="a", extra_body={"return_token_ids": True, **fields}, **GREEDY
    )
    return reply.choices[0]


def test_a_stale_id_in_config_json_is_an_ordinary_word(serve, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    the, cat = transformers.AutoTokenizer.from_pretrained(folder).encode(" the cat")
    update_json(folder / "config.json", eos_token_id=the)
    update_json(folder / "generation_config.json", eos_token_id=[2, cat], skip_special_tokens=False)
    lookup = {"method": "ngram", "num_speculative_tokens": 3}
    server = serve(folder, "--speculative-config", json.dumps(lookup))

    free = complete(server, logit_bias={the: 100})
    assert (free.text, free.finish_reason) == (" the" * 12, "length")
    dictated = complete(server, guided_choice=[" the dog the end"])
    assert (dictated.text, dictated.finish_reason) == (" the dog the end", "stop")
    chosen = complete(server, guided_regex="( the| dog){3}!", logit_bias={the: 100})
    assert (chosen.text, chosen.finish_reason) == (" the the the!", "stop")
    ended = complete(server, logit_bias={cat: 100})
    assert (ended.token_ids, ended.finish_reason, ended.stop_reason) == ([cat], "stop", None)
    # The generation config's other defaults hold too.
    assert complete(server, logit_bias={1: 100}).text == "<|im_start|>" * 12
    assert complete(server, logit_bias={1: 100}, skip_special_tokens=True).text == ""


def test_a_sentencepiece_model_with_chat_template_json_chats_under_a_constraint(serve, tmp_path):
    folder, model = save_tiny_llama(tmp_path, vocab_size=288), io.BytesIO()
    for file in (*folder.glob("tokenizer*"), *folder.glob("chat_template*")):
        file.unlink()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat", "on the mat"] * 4),
        model_writer=model,
        model_type="bpe",
        vocab_size=280,
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    messages = [{"role": "user", "content": "the cat 🦜"}]

    server = serve(folder)
    reply = server.client.chat.completions.create(
        model=server.model,
        messages=messages,
        extra_body={"guided_choice": ["the mat 🦜"], "return_token_ids": True},
    )
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(messages, chat_template=template)["input_ids"]
    assert reply.prompt_token_ids == expected
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("the mat 🦜", "stop")
