import unicodedata

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from actstore import ActstoreError
from actstore.corpus import load_corpus
from actstore.extract import extract_activations
from actstore.models.text.tokenising import tokenise
from tests.support.data import conllu
from tests.support.models import Plain, byte_level_tokenizer, relative_error, save_tiny, tiny_model

LANGUAGES = ["en_ewt", "zh_gsd", "de_gsd", "fr_gsd", "ru_gsd", "tr_imst", "nl_alpino-2.5"]
TOKENIZERS = ["openai-community/gpt2", "google-bert/bert-base-multilingual-cased", "FacebookAI/xlm-roberta-base"]


def test_a_text_gives_the_same_vectors_alone_and_beside_others_with_left_padding(tmp_path, store):
    folder = save_tiny(tmp_path / "left", "gpt2")
    byte_level_tokenizer(padding_side="left", pad_token="</s>").save_pretrained(folder)
    alone = extract_activations(folder, ["Hi"], store).select(unit="subword")
    beside = extract_activations(folder, ["the cat " * 20, "Hi"], tmp_path / "b.zarr").select(
        unit="subword", where="text == 1"
    )
    assert relative_error(beside, alone) < 1e-5


def test_a_repeated_word_is_aligned_in_each_of_its_places(tiny, write, store):
    lines = ["1|qu';SpaceAfter=No", "2|il", "3|qu';SpaceAfter=No", "4|on", "5|qu'"]
    words = extract_activations(tiny("gpt2"), write("a.conllu", conllu(lines)), store, final_norm=True).select(
        where='form == "qu\'"'
    )
    expected = [Plain(tiny("gpt2")).pooled("qu'il qu'on qu'", start, start + 3, "last") for start in (0, 6, 12)]
    assert relative_error(words[0], np.stack(expected, axis=1)) < 1e-4


def test_a_word_without_a_token_is_nan_and_its_neighbours_keep_theirs(tiny, store, notices):
    opened = extract_activations(tiny("bert"), ["a \ufffd b"], store)
    values, plain = opened.select().values[0], Plain(tiny("bert"))
    assert np.isnan(values[:, 1]).all()
    assert relative_error(values[:, [0, 2]], plain.hidden_states(plain.tokenizer("a b")["input_ids"])[:, 1:3]) < 1e-5
    assert opened.info()["models"]["bert"]["words_without_token"] == 1
    assert "1 words have no token" in notices.text


def test_spacing_by_words_reads_each_word_after_a_space(tiny, write, store):
    path = write("a.conllu", conllu(["1-2|zum;SpaceAfter=No", "1|zu", "2|dem", "3|."]))
    words, plain = (
        extract_activations(tiny("gpt2"), path, store, spacing="words", final_norm=True).select(),
        Plain(tiny("gpt2")),
    )
    expected = [plain.pooled(" zu dem .", *place, "last") for place in ((1, 3), (4, 7), (8, 9))]
    assert relative_error(words[0], np.stack(expected, axis=1)) < 1e-4


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("text", ["The cat", "<s>The cat"])
def test_bos_is_there_exactly_once(family, text, tiny, store):
    tokens = extract_activations(tiny(family), [text], store, bos=True).select(unit="subword")
    assert np.flatnonzero(tokens["token_id"] == 0).tolist() == np.flatnonzero(tokens["special"]).tolist() == [0]


def test_offsets_without_width_are_refused(store):
    class Broken(transformers.PreTrainedTokenizerFast):
        def __call__(self, *arguments, **options):
            encoded = super().__call__(*arguments, **options)
            encoded["offset_mapping"] = [
                [(start, start) for start, _ in offsets] for offsets in encoded["offset_mapping"]
            ]
            return encoded

    tokenizer = Broken(tokenizer_object=byte_level_tokenizer().backend_tokenizer)
    with pytest.raises(ActstoreError, match="impossible character offsets"):
        extract_activations(tiny_model("gpt2"), ["Sample input"], store, tokenizer=tokenizer)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_every_token_of_a_long_text_comes_from_a_window_that_holds_it(family, tmp_path, store, notices):
    folder = save_tiny(tmp_path / family, family, max_position_embeddings=512)
    plain, text = Plain(folder), " ".join(np.random.default_rng(0).choice(["the", "a", "is"], 600))
    ids = plain.tokenizer(text)["input_ids"]
    values = extract_activations(folder, [text], store, final_norm=True).select(unit="subword").values[0]
    first, last = (ids[:511] + ids[-1:], ids[:1] + ids[-511:]) if family == "bert" else (ids[:512], ids[-512:])
    assert values.shape[1] == len(ids) >= 600
    assert np.isfinite(values).all()
    assert relative_error(values[:, :250], plain.hidden_states(first)[:, :250]) < 1e-4
    assert relative_error(values[:, -50:], plain.hidden_states(last)[:, -50:]) < 1e-4
    assert "overlapping windows" in notices.text


def test_goldfish_gets_its_own_tokenizer_and_leading_token(tmp_path, store):
    folder = tmp_path / "goldfish"
    tiny_model("gpt2").save_pretrained(folder)
    pieces = Tokenizer(models.Unigram([("<unk>", 0), ("▁", -3), ("▁क", -1), ("ि", -1), ("▁a", -1)], unk_id=0))
    pieces.pre_tokenizer = pre_tokenizers.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, unk_token="<unk>", cls_token="[CLS]").save_pretrained(
        folder
    )
    config = folder / "tokenizer_config.json"
    config.write_text(
        config.read_text()
        .replace("TokenizersBackend", "AlbertTokenizer")
        .replace("PreTrainedTokenizerFast", "AlbertTokenizer")
    )
    assert "AlbertTokenizer" in config.read_text()
    assert extract_activations(folder, ["कि a z"], store).select(unit="subword")["token_id"].values.tolist() == [
        5,
        2,
        3,
        4,
        1,
        0,
    ]


@pytest.mark.parametrize(
    "name", [TOKENIZERS[0], *(pytest.param(name, marks=pytest.mark.slow) for name in TOKENIZERS[1:])]
)
def test_in_every_language_a_word_has_exactly_the_tokens_that_overlap_it(corpora, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for language in LANGUAGES:
        corpus = load_corpus(next((corpora / "ud" / language).glob("*test*")))
        texts, runs = corpus.texts["text"].tolist(), tokenise(corpus, tokenizer, "natural", None).words.to_numpy()
        offsets = tokenizer(texts, return_offsets_mapping=True)["offset_mapping"]
        firsts = np.cumsum([0, *map(len, offsets)])
        for (text, start, end), run in zip(corpus.words[["text", "start", "end"]].values.tolist(), runs, strict=True):
            overlapping = [n for n, (a, b) in enumerate(offsets[text]) if a < b and a < end and b > start]
            assert list(range(*run)) == [firsts[text] + n for n in overlapping]
            covered = {place for n in overlapping for place in range(*offsets[text][n])}
            # Normalisation can leave a combining accent or an invisible character outside every token.
            left = {unicodedata.category(texts[text][place]) for place in range(start, end) if place not in covered}
            assert not overlapping or left <= {"Zs", "Mn", "Cf"}
