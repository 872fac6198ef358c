from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glassrun import GlassrunError, Vocabulary
from glassrun.records import read_examples

LINES = ["the cat sat on the mat", "the dog sat on the cat"] * 3
PIECES = ["<pad>", "<EOS>", "the_", "ca", "cat", "s_", ", _", *"abcehstu_\\;0123456789 ,"]
LOSSLESS = [
    Vocabulary.build([], unit="bytes"),
    Vocabulary.build(LINES, unit="subwords", size=300),
    Vocabulary(PIECES, unit="tensor2tensor"),
]


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.text() | st.text("the cat_\\u;1<EOS>\n"))
def test_bytes_and_subwords_spell_any_text_exactly(text):
    for vocabulary in LOSSLESS:
        assert vocabulary.decode(vocabulary.encode(text)) == text


@pytest.mark.parametrize("unit", ["words", "characters", "bytes", "subwords"])
def test_a_saved_vocabulary_gives_the_same_ids(tmp_path, unit):
    built = Vocabulary.build(LINES, unit=unit)
    built.save(tmp_path)
    loaded = Vocabulary.load(tmp_path)
    assert loaded.tokens == built.tokens == Vocabulary.build(LINES[::-1], unit=unit).tokens
    assert loaded.encode("the dog sat") == built.encode("the dog sat")
    assert loaded.decode(loaded.encode("the dog sat")) == "the dog sat"
    assert not {built.pad_id, built.eos_id} & set(built.encode("the <pad> <EOS>"))


def test_subwords_merge_what_is_common():
    assert len(LOSSLESS[1].encode("the cat")) == 2


def test_words_past_the_size_become_unk_and_are_counted():
    vocabulary, unknown = Vocabulary.build(LINES, unit="words", size=5), Counter()
    assert vocabulary.tokens == ("<pad>", "<EOS>", "<unk>", "the", "cat")
    assert vocabulary.encode("the dog <unk> dog", unknown=unknown) == [3, 2, 2, 2]
    assert unknown == {"dog": 2}


def test_decoding_stops_at_eos_and_skips_padding():
    vocabulary = Vocabulary(["<pad>", "<EOS>", "a", "b"])
    assert vocabulary.decode([2, 0, 3, 1, 2]) == "a b"
    with pytest.raises(GlassrunError, match="Id 4 is outside"):
        vocabulary.decode([4])


def test_a_tokens_file_keeps_its_line_numbers_as_ids(tmp_path):
    (tmp_path / "v.tokens").write_text("the\ncat\n<EOS>\n")
    vocabulary = Vocabulary.load(tmp_path / "v.tokens")
    assert (vocabulary.pad_id, vocabulary.eos_id, vocabulary.unk_id) == (None, 2, 3)
    assert vocabulary.decode(vocabulary.encode("the cat purrs")) == "the cat <unk>"


def test_a_subwords_file_is_matched_longest_piece_first(tmp_path):
    (tmp_path / "v.subwords").write_text("".join(f"'{piece}'\n" for piece in PIECES))
    vocabulary = Vocabulary.load(tmp_path / "v.subwords")
    pieces = [vocabulary.tokens[number] for number in vocabulary.encode("the cats, é")]
    assert pieces == ["the_", "cat", "s_", ", _", *"\\233;_"]


def test_real_tensor2tensor_records_encode_back_to_their_ids(real_data):
    vocabulary = Vocabulary.load(
        real_data / "vocab/trax--vocab.translate_ende_wmt32k.32768.subwords"
    )
    shard = real_data / "tfrecords/trax--translate_ende_wmt32k-train-00000-of-00001"
    rows = [ids.tolist() for example in read_examples(shard) for ids in example.values()]
    assert len(rows) == 20
    for ids in rows:
        assert [*vocabulary.encode(vocabulary.decode(ids)), vocabulary.eos_id] == ids


def test_unusable_vocabularies_are_refused(tmp_path):
    (tmp_path / "v.tokens").write_text("a\nb\n")
    with pytest.raises(GlassrunError, match="v.tokens.*<EOS>"):
        Vocabulary.load(tmp_path / "v.tokens")
    with pytest.raises(GlassrunError, match="258 or more"):
        Vocabulary.build(LINES, unit="subwords", size=100)
    with pytest.raises(GlassrunError, match="Did you mean 'words'"):
        Vocabulary.build(LINES, unit="word")
