"""A record's checksum, and how it tells damage from a later release's work."""

import json

import msgspec
import pytest

from deltafin.tiers.system.files import NewerFormatError
from deltafin.tiers.system.records import DamagedError, encode_record, read_record, write_record


class Note(msgspec.Struct):
    version: int
    name: str = ""
    sizes: list[float] = []


@pytest.mark.parametrize("version", [1, 2])
def test_no_flipped_bit_changes_a_record_or_passes_it_off_as_a_later_one(version, tmp_path):
    path, note = tmp_path / "note.json", Note(version, "Données", [1e-5, 3])
    data, refused = encode_record(note), 0
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        try:
            assert read_record(path, Note, 2) == note
        except DamagedError:
            refused += 1
    assert refused > 7 * len(data)


def test_a_record_of_the_first_release_has_no_checksum_and_is_read(tmp_path):
    (path := tmp_path / "note.json").write_text('{"version": 1, "name": "old"}')
    assert read_record(path, Note, 1) == Note(1, "old")


def test_a_record_that_an_editor_has_only_laid_out_anew_is_sound(tmp_path):
    write_record(path := tmp_path / "note.json", Note(1, "é", [0.1]))
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True, indent=7))
    assert read_record(path, Note, 1) == Note(1, "é", [0.1])


@pytest.mark.parametrize("version", [2, 3, 99])
def test_a_later_version_is_refused_as_such(version, tmp_path):
    write_record(path := tmp_path / "note.json", Note(version))
    with pytest.raises(NewerFormatError, match=f"has format {version}"):
        read_record(path, Note, 1)
