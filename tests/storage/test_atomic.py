import contextlib
import json
import os
from unittest import mock

import jax
import numpy as np
import pytest

from smoothjax._devices import hosts
from smoothjax._devices.hosts import broadcast, on_first_process
from smoothjax._files.atomic import write_atomically
from smoothjax._files.formats import Format
from tests.storage.test_locks import without_flock


@pytest.mark.parametrize(
    "required, message",
    [
        (("a", "b", "c"), "`b` is missing; `c` is missing"),
        ({"a": dict, "b": int}, "`b` is missing; `a` must be of type dict, not None"),
    ],
)
def test_required_keys_are_named_with_the_file(required, message):
    kind = Format("thing", 1, required=required)
    assert kind.parse(json.dumps(kind.stamp({"a": {}, "b": 1, "c": None})), "f")["b"] == 1
    with pytest.raises(ValueError, match=f"my.json .*{message}"):
        kind.parse(json.dumps(kind.stamp({"a": None})), "my.json")
    with pytest.raises(ValueError, match="Upgrade"):
        kind.parse(json.dumps(Format("thing", 2).stamp({})), "my.json")


@pytest.mark.parametrize("flock", [True, False])
def test_the_next_writer_clears_what_killed_writers_left(tmp_path, flock):
    old = [f".m[1].{'a' * 16}.partial", ".m[1].12.partial", ".m[1].state.12.partial"]
    fresh = [f".m[1].{'b' * 16}.partial", ".m[1].13.partial"]
    for name in old + fresh:
        (tmp_path / name).write_bytes(b"half")
    for name in old:
        os.utime(tmp_path / name, (0, 0))
    with contextlib.nullcontext() if flock else without_flock():
        write_atomically(tmp_path / "m[1]", b"whole")
    assert set(os.listdir(tmp_path)) == {"m[1]", old[2], *fresh[flock:]}


@pytest.mark.parametrize("flock", [True, False])
def test_a_live_writer_keeps_its_partial_file(tmp_path, monkeypatch, flock):
    def overtake(descriptor):
        monkeypatch.undo()
        write_atomically(tmp_path / "m", b"second")
        assert os.fstat(descriptor).st_nlink == 1

    monkeypatch.setattr(os, "fsync", overtake)
    with contextlib.nullcontext() if flock else without_flock():
        write_atomically(tmp_path / "m", b"first")
    assert (tmp_path / "m").read_bytes() == b"first" and os.listdir(tmp_path) == ["m"]


def test_a_writer_that_was_taken_for_dead_writes_again(tmp_path, monkeypatch):
    def clear(_):
        monkeypatch.undo()
        next(tmp_path.iterdir()).unlink()

    monkeypatch.setattr(os, "fsync", clear)
    write_atomically(tmp_path / "m", b"whole")
    assert (tmp_path / "m").read_bytes() == b"whole"


def test_a_broadcast_in_pieces_changes_no_bit(monkeypatch):
    monkeypatch.setattr(hosts, "_PIECE", 7)
    array = np.array([[np.pi, -0.0], [np.nan, 1e300]]).T
    assert hosts.broadcast_array(array).tobytes() == array.tobytes()
    assert broadcast({"é": [1, None]}) == {"é": [1, None]}


@pytest.mark.parametrize("kind", [OSError, ValueError])
def test_an_error_of_the_first_process_reaches_the_others(monkeypatch, kind):
    action, sent = mock.Mock(side_effect=kind("no")), []
    monkeypatch.setattr(hosts, "broadcast", lambda value: sent.append(value) or sent[0])
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "process_index", mock.Mock(side_effect=[0, 1]))
    for _ in range(2):
        with pytest.raises(kind, match="no"):
            on_first_process(action)
    assert action.call_count == 1
