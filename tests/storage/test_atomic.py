import json
import os
from unittest import mock

import jax
import numpy as np
import pytest

from smoothjax._devices import hosts
from smoothjax._devices.hosts import broadcast, on_first_process
from smoothjax._files.atomic import write_atomically
from smoothjax._files.formats import Format, read_text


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["Baë Fâfî-Maçsüvä,café", "cat \N{CAT}\n"])
def test_short_text_is_not_taken_for_another_encoding(tmp_path, text, encoding):
    (tmp_path / "names").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "names") == text


def test_a_failed_write_leaves_the_earlier_file(tmp_path, monkeypatch):
    write_atomically(tmp_path / "m", b"first")
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(28, "No space left")))
    with pytest.raises(OSError, match=r"No space left.*intact"):
        write_atomically(tmp_path / "m", b"second")
    assert (tmp_path / "m").read_bytes() == b"first" and os.listdir(tmp_path) == ["m"]


def test_a_replaced_file_keeps_its_permissions_and_a_link_to_it(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to(real)
    write_atomically(tmp_path / "link", b"new")
    assert real.read_bytes() == b"new" and real.stat().st_mode & 0o777 == 0o600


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
