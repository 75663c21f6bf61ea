import pytest

import minigrad as mg
from minigrad.models import Alphabet


def test_any_text_round_trips():
    text = "naïve 雪\n\x00🎹$_"
    assert Alphabet(text).decode(Alphabet(text).encode(text)) == text


def test_a_new_character_is_refused_by_name_or_becomes_the_spare_symbol():
    with pytest.raises(ValueError, match="'é' at position 2"):
        Alphabet("abc").encode("abé")
    alphabet = Alphabet("aaabbc", size=3)
    assert (len(alphabet), alphabet.decode(alphabet.encode("abcé"))) == (3, "ab��")


def test_gaps_are_marked():
    numbers, missing = Alphabet("abc").encode_gaps("c__b")
    assert (list(numbers[~missing]), list(missing)) == ([2, 1], [False, True, True, False])


@pytest.mark.parametrize("size", [None, 4, 50])
def test_saves_without_its_text(size, tmp_path):
    alphabet = Alphabet("a secret " * 10_000, size)
    mg.save(alphabet, tmp_path / "alphabet.npz")
    assert vars(mg.load(tmp_path / "alphabet.npz")) == vars(alphabet)
    assert (tmp_path / "alphabet.npz").stat().st_size < 5000
