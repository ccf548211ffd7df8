import hashlib
import socket
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from iterqa_fast.data import download, read_vectors
from iterqa_fast.errors import InputError
from tests.data.samples import zipped

ARCHIVE = zipped({"narrow.txt": "a 1", "wide.txt": "a 1 2"})
REMEDY = "--train, --dev and --vectors"


@pytest.fixture
def offer(monkeypatch):
    """Make a file on a loopback port the only source there is."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def offer(port):
        url = f"http://127.0.0.1:{port}/vectors.zip"
        source = download.Source(url, hashlib.sha256(ARCHIVE).hexdigest(), 1, "wide.txt")
        monkeypatch.setattr(download, "SOURCES", {"vectors": source})

    return offer


@pytest.fixture
def served(tmp_path, offer):
    """The path whose content the server hands out."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        offer(server.server_port)
        yield tmp_path / "vectors.zip"
        server.shutdown()


def test_a_file_is_downloaded_once(served, monkeypatch):
    served.write_bytes(ARCHIVE)
    path = download.fetch("vectors")
    assert read_vectors(path).matrix.tolist() == [[1, 2]]
    served.unlink()
    monkeypatch.setitem(sys.modules, "pooch", None)
    assert download.fetch("vectors") == path


def test_a_wrong_file_is_discarded(served, cache):
    served.write_bytes(ARCHIVE[:-1])
    with pytest.raises(InputError, match=f"SHA-256.*{REMEDY}"):
        download.fetch("vectors")
    assert list((cache / "downloads").iterdir()) == []


def test_a_missing_file_gives_the_status(served):
    with pytest.raises(InputError, match=f"404.*{REMEDY}"):
        download.fetch("vectors")


def test_offline_it_names_the_flags_to_pass(offer):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        offer(not_listening.getsockname()[1])
        with pytest.raises(InputError, match=f"Could not download.*{REMEDY}"):
            download.fetch("vectors")


def test_without_pooch_it_names_the_flags_to_pass(served, monkeypatch):
    monkeypatch.setitem(sys.modules, "pooch", None)
    with pytest.raises(InputError, match=f"pooch.*{REMEDY}"):
        download.fetch("vectors")
