"""Files of tokens as people save them."""

from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from support import epoch_of, feed_for, resolved

from ignite_bench import DataError, RunConfig
from ignite_bench.workloads.language.tokens import open_tokens

IDS = np.random.default_rng(0).integers(2048, size=400)


def opened(path=".", **options):
    return open_tokens(RunConfig(dataset_path=str(path), recipe="language-model", **options))


def ids_of(*splits):
    return [int(each) for split in splits for file in split for each in file.read(0, file.length)]


def as_llm_c(ids, magic, dtype):
    return np.array([magic, 1, len(ids)] + [0] * 253, "<i4").tobytes() + ids.astype(dtype).tobytes()


FORMS = {
    **{f"{dtype}.bin": lambda path, dtype=dtype: IDS.astype(dtype).tofile(path) for dtype in ("u2", "u4", "i4", "i8")},
    "gpt2.bin": lambda path: path.write_bytes(as_llm_c(IDS, 20240520, "u2")),
    "LLAMA.BIN": lambda path: path.write_bytes(as_llm_c(IDS, 20240801, "u4")),
    "flat.npy": lambda path: np.save(path, IDS),
    "rows.npy": lambda path: np.save(path, IDS.reshape(20, 20).astype(">u2")),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_tokens_and_fingerprint(name):
    FORMS[name](Path(name))
    np.save("plain.npy", IDS)
    corpus = opened(name)
    assert (ids_of(corpus.train), ids_of(corpus.test)) == (IDS[:380].tolist(), IDS[380:].tolist())
    assert corpus.fingerprint == opened("plain.npy").fingerprint


@pytest.mark.parametrize(("vocabulary", "dtype"), [(4, "u2"), (65, "u2"), (50_257, "u2"), (4, "u4"), (128_256, "u4")])
def test_the_width_of_raw_ids_is_recognised(vocabulary, dtype):
    (ids := np.random.default_rng(0).integers(vocabulary, size=400)).astype(dtype).tofile("all.bin")
    corpus = opened("all.bin")
    assert ids_of(corpus.train, corpus.test) == ids.tolist()


@pytest.mark.parametrize(
    "names",
    [
        ("train.bin", "val.bin", "test.bin", "input.txt"),
        ("web_train_000001.bin", "web_val_000000.bin"),
        ("Train/0.txt", "Valid/0.txt", "README.txt"),
        ("wiki.train.raw", "wiki.test.raw"),
        ("corpus.bin", "validation.bin", ".cache/train.bin"),
    ],
)
def test_the_splits_follow_the_names(names):
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
        IDS.astype("u2").tofile(name)
    corpus = opened()
    assert [str(file.path) for file in (*corpus.train, *corpus.test)] == list(names[:2])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.bin": b""}, "is empty"),
        ({"a.bin": b"plain words\n" * 9}, "give it the ending .txt"),
        ({"a.bin": IDS.astype("u2").tobytes()[:-1]}, "odd number of bytes"),
        ({"a.bin": as_llm_c(IDS, 20240520, "u2")[:-2]}, "By its header"),
        ({"a.bin": (IDS % 65).astype("u1").tobytes()}, "one byte for each token, or uint16"),
        ({"a.bin": np.append(IDS, -100).astype("i4").tobytes()}, "token id -100"),
        ({"weights.bin": b"PK\x03\x04 and so on", "input.txt": b"text"}, "archive or a pickle"),
        ({"train.bin": IDS.astype("u2").tobytes(), "val.bin": IDS.astype("u4").tobytes()}, "differ in width"),
        ({"train_ids.bin": b"", "train_attention_mask.bin": b""}, "mask.bin holds no tokens"),
        ({"train.txt": b"a", "train_extra.txt": b"ab"}, "extra.txt beside its training files"),
        ({"a.npy": b"\x93NUMPY cut"}, "Cannot read"),
        ({"a.jsonl": b"{}"}, "neither tokens"),
        ({"val.txt": b"a", "test.txt": b"b"}, "only held-out"),
        ({"train.txt": b"a", "all.txt": b"ab"}, "all.txt beside its training files"),
        ({"a.txt": b"too short"}, "Lower --sequence_length"),
        ({"a.bin": (IDS + 2000).astype("u2").tobytes()}, "token id 4,0.., and the model's go from 0 to 2,047"),
    ],
)
def test_faults_are_named(files, message):
    for name, content in files.items():
        Path(name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        resolved(dataset_path=".", recipe="language-model", sequence_length=16, batch_size=1)


@pytest.mark.parametrize("array", [IDS / 2, np.array([None]), np.asfortranarray(IDS.reshape(20, 20)), IDS - 100])
def test_arrays_that_hold_no_ids_are_refused(array):
    np.save("a.npy", array)
    with pytest.raises(DataError, match=r"a\.npy"):
        resolved(dataset_path="a.npy", recipe="language-model", sequence_length=16, batch_size=1)


def test_an_id_outside_the_sample_is_found_when_it_is_read(monkeypatch):
    monkeypatch.setattr("ignite_bench.workloads.language.tokens.SAMPLED_TOKENS", 8)
    np.save("a.npy", np.where(np.arange(400) == 100, 2048, IDS))
    feed = feed_for(dataset_path="a.npy", recipe="language-model", sequence_length=16, batch_size=1)
    with pytest.raises(DataError, match="token id 2,048"):
        epoch_of(feed)


def test_an_epoch_predicts_every_token_once_on_any_number_of_ranks():
    for name, ids in {"train-0": range(33), "train-1": range(100, 103), "train-2": range(200, 233), "val": [1]}.items():
        np.save(name, np.array(ids))
    options = {"dataset_path": ".", "recipe": "language-model", "sequence_length": 8, "global_batch_size": 4}
    batches = epoch_of(feed_for(**options))
    assert all(torch.equal(tokens + 1, targets) for tokens, targets in batches)
    assert sorted(torch.cat([each[1] for each in batches]).flatten().tolist()) == [*range(1, 33), *range(201, 233)]
    halves = [epoch_of(feed_for(rank=rank, world_size=2, **options)) for rank in range(2)]
    assert torch.equal(torch.cat([half[1][0] for half in halves]), batches[1][0])
    assert not torch.equal(epoch_of(feed_for(**options), 2)[0][0], batches[0][0])


def test_a_tokenizer_reads_the_text():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "to": 1, "be": 2, "or": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("words")
    Path("a.txt").write_text("to be or not to be " * 10, "utf-8-sig")
    corpus = opened("a.txt", tokenizer="words")
    assert (ids_of(corpus.train, corpus.test), len(ids_of(corpus.test))) == ([1, 2, 3, 0, 1, 2] * 10, 3)
