import hashlib
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet
import pytest

from orchestrator.tasks.studies import text

PLAY = b"First speaker:\nGood morrow.\n"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Stands in for both corpora's hosts. `files` is what it serves, and `asked` what it was asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_response(200 if self.path in server.files else 404)
            self.end_headers()
            self.wfile.write(server.files.get(self.path, b""))

        def log_message(self, *_):
            pass

    table = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["", " = Title = \n", "", " A paragraph . \n"]}), table)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address, wikitext = f"http://127.0.0.1:{server.server_port}", text.DOWNLOADS["wikitext-103"].url
        server.asked, server.files = [], {"/play.txt": PLAY, wikitext.format(hub=""): table.getvalue()}
        downloads = {
            "tiny-shakespeare": text.Download(f"{address}/play.txt", hashlib.sha256(PLAY).hexdigest()),
            "wikitext-103": text.Download(wikitext, hashlib.sha256(table.getvalue()).hexdigest()),
        }
        monkeypatch.setattr(text, "DOWNLOADS", downloads)
        for name, value in {
            "XDG_CACHE_HOME": tmp_path,
            "HF_ENDPOINT": address,
            "HF_HUB_OFFLINE": 0,
            "no_proxy": "*",
        }.items():
            monkeypatch.setenv(name, str(value))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_trials_that_start_together_download_once(server):
    with ThreadPoolExecutor(4) as pool:
        results = set(pool.map(lambda _: text.read_text("tiny-shakespeare", None), range(4)))
    assert results == {(PLAY, hashlib.sha256(PLAY).hexdigest())}
    assert server.asked == ["/play.txt"]


def test_wikitext_comes_from_the_hub_a_paragraph_a_row(server):
    assert text.read_text("wikitext-103", None)[0] == b"= Title =\n\nA paragraph ."


@pytest.mark.parametrize(("files", "reason"), [({"/play.txt": PLAY[:5]}, "wrong checksum"), ({}, "404")])
def test_a_bad_download_is_not_kept(server, tmp_path, files, reason):
    server.files = files
    with pytest.raises(OSError, match=f"{reason}.*text_file=FILE"):
        text.read_text("tiny-shakespeare", None)
    assert [path for path in tmp_path.rglob("tiny-*") if path.suffix != ".lock"] == []


def test_offline_only_the_cache_is_read(server, monkeypatch):
    text.read_text("tiny-shakespeare", None)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert text.read_text("tiny-shakespeare", None)[0] == PLAY
    with pytest.raises(OSError, match="HF_HUB_OFFLINE"):
        text.read_text("wikitext-103", None)
    assert len(server.asked) == 1


def test_a_file_and_the_python_docs_need_no_download(server, tmp_path):
    (tmp_path / "mine.txt").write_bytes(b"mine")
    assert text.read_text("wikitext-103", tmp_path / "mine.txt")[0] == b"mine"
    assert len(text.read_text("python-docs", None)[0]) > 300_000
    assert server.asked == []
