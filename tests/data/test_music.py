import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrad import data

PIECE = [[21, 60], [], [60.0, 108], [60]]
ROLL = np.zeros((4, 88), np.float32)
ROLL[[0, 0, 2, 2, 3], [0, 39, 39, 87, 39]] = 1


def as_json(piece):
    return json.dumps({"train": [PIECE, PIECE[:1]], "valid": [piece], "test": [PIECE]}).encode()


def write_mat(path, roll):
    cells = np.empty((1, 2), object)
    cells[0, 0], cells[0, 1] = roll, roll[:1]
    splits = dict.fromkeys(["traindata", "validdata", "testdata"], cells)
    pytest.importorskip("scipy.io").savemat(path, splits)


@pytest.mark.parametrize("name", ["music.json", "music.json.gz", "music.mat"])
def test_every_format_gives_the_same_rolls(tmp_path, name):
    path = tmp_path / name
    if name.endswith(".mat"):
        write_mat(path, ROLL.astype(np.uint8))
    else:
        path.write_bytes(gzip.compress(as_json(PIECE)) if name.endswith(".gz") else as_json(PIECE))
    rolls = data.piano_rolls(path)
    assert list(rolls) == ["train", "valid", "test"]
    assert [roll.shape for roll in rolls["train"]] == [(4, 88), (1, 88)]
    np.testing.assert_array_equal(rolls["test"][0], ROLL, strict=True)
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(ValueError, match="truncated"):
        data.piano_rolls(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (as_json([[60], [20]]), "valid piece 0, step 1: 20 is not"),
        (as_json([[60.5]]), "60.5 is not"),
        (as_json([60, 62]), "each a list of MIDI notes"),
        (as_json([]), "one or more steps"),
        (b'{"train": [[[60]]]}', "under 'valid'"),
        (b"[]", "under 'train'"),
    ],
    ids=range(6),
)
def test_faulty_json_is_named(tmp_path, content, message):
    (tmp_path / "music.json").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        data.piano_rolls(tmp_path / "music.json")


def test_a_transposed_matrix_is_refused(tmp_path):
    write_mat(tmp_path / "music.mat", ROLL.T)
    with pytest.raises(ValueError, match="train piece 0 has the wrong width"):
        data.piano_rolls(tmp_path / "music.mat")


@given(st.recursive(st.integers(0, 127) | st.floats() | st.none() | st.text(max_size=2), st.lists))
def test_any_json_piece_is_read_note_for_note_or_named(tmp_path, piece):
    (tmp_path / "music.json").write_bytes(as_json(piece))
    try:
        (roll,) = data.piano_rolls(tmp_path / "music.json")["valid"]
    except ValueError as error:
        assert "valid piece 0" in str(error)
    else:
        assert [set(np.flatnonzero(step) + 21) for step in roll] == [set(step) for step in piece]


def test_midi_holds_notes_and_keeps_time(tmp_path):
    mido = pytest.importorskip("mido")
    data.write_midi(np.vstack([ROLL, np.zeros(88)]), tmp_path / "a.mid", steps_per_minute=60)
    events, seconds = [], 0
    for message in mido.MidiFile(tmp_path / "a.mid"):
        seconds += message.time
        if not message.is_meta:
            events.append((round(seconds, 6), message.note, message.type == "note_on"))
    assert [event[:2] for event in events if event[2]] == [(0, 21), (0, 60), (2, 60), (2, 108)]
    assert [event[:2] for event in events if not event[2]] == [(1, 21), (1, 60), (3, 108), (4, 60)]
    assert seconds == pytest.approx(5)
