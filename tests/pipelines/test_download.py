import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from detlab_pipelines.download import DATASETS, Archive, DownloadError, download_dataset
from detlab_pipelines.errors import DataError
from tests.pipelines.datasets import (
    generate_samples,
    get_expected_objects,
    get_scanned_objects,
    scan_paths,
    write_devkit,
)

TRAIN, VAL = generate_samples(4), generate_samples(2, 1, "v")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, start = self.server, int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        server.requests.append((self.path, start))
        content = server.files[self.path]
        if len(server.requests) > server.down_after:
            return self.send_error(503)
        if server.supports_ranges and start >= len(content):
            return self.send_error(416)
        body = content[start:] if server.supports_ranges else content
        self.send_response(206 if server.supports_ranges else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body[: server.drop_after])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve a dataset named pets as one tar and one zip archive."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.requests, server.supports_ranges, server.drop_after, server.down_after = (
            {},
            [],
            True,
            None,
            99,
        )
        for split, samples, archive_format in (("train", TRAIN, "tar"), ("val", VAL, "zip")):
            write_devkit(tmp_path / split / "VOCdevkit", **{split: samples})
            archive = Path(shutil.make_archive(tmp_path / split, archive_format, tmp_path / split))
            server.files[f"/{archive.name}"] = archive.read_bytes()
        archives = [Archive(server.url + path, hashlib.md5(body).hexdigest()) for path, body in server.files.items()]
        monkeypatch.setitem(DATASETS, "pets", archives)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def assert_complete(directory):
    scan = scan_paths(directory)
    assert (get_scanned_objects(scan, "train"), get_scanned_objects(scan, "val")) == (
        get_expected_objects(TRAIN),
        get_expected_objects(VAL),
    )


def test_download_repeated_fetches_once(server, tmp_path):
    progress = []
    assert_complete(download_dataset("pets", tmp_path / "out", on_progress=lambda *step: progress.append(step)))
    assert progress[-1] == (len(server.files["/val.zip"]),) * 2
    assert download_dataset("pets", tmp_path / "out") == tmp_path / "out/pets"
    assert server.requests == [("/train.tar", 0), ("/val.zip", 0)]
    assert not (tmp_path / "out/.pets.partial").exists()


def test_download_dropped_connection_resumes(server, tmp_path):
    server.drop_after = 3000
    assert_complete(download_dataset("pets", tmp_path / "out"))
    assert server.requests[:3] == [("/train.tar", 0), ("/train.tar", 3000), ("/train.tar", 6000)]


@pytest.mark.parametrize("ranges", [True, False])
def test_download_after_failure_resumes(server, tmp_path, ranges):
    server.drop_after, server.down_after = 3000, 1
    with pytest.raises(DownloadError, match=r"Failed to download .*train.tar.*503.*again to resume"):
        download_dataset("pets", tmp_path / "out")
    assert not (tmp_path / "out/pets").exists()
    server.requests, server.supports_ranges, server.drop_after, server.down_after = [], ranges, None, 99
    assert_complete(download_dataset("pets", tmp_path / "out"))
    assert server.requests[0] == ("/train.tar", 3000)


def test_download_wrong_checksum_raises_and_refetches(server, tmp_path):
    original = server.files["/val.zip"]
    server.files["/val.zip"] = original[::-1]
    with pytest.raises(DownloadError, match=r"val.zip has MD5 checksum"):
        download_dataset("pets", tmp_path / "out")
    server.files["/val.zip"] = original
    assert_complete(download_dataset("pets", tmp_path / "out"))
    assert [path for path, _ in server.requests] == ["/train.tar", "/val.zip", "/val.zip"]


def test_download_mirror_serves_archives_by_name(server, tmp_path):
    server.files = {f"/mirror{path}": body for path, body in server.files.items()}
    assert_complete(download_dataset("pets", tmp_path / "out", mirror=f"{server.url}/mirror/"))


def test_download_unknown_name_lists_choices(tmp_path):
    with pytest.raises(DataError, match="Choose from: voc2007, voc2012, coco2017"):
        download_dataset("voc", tmp_path)


@pytest.mark.parametrize("template", ["http://ann:SECRET@{host}", "http://{host}/?token=SECRET", "ann:SECRET@{host}"])
def test_download_mirror_with_credentials_raises_without_them(server, tmp_path, template):
    with pytest.raises(DataError, match="mirror must") as raised:
        download_dataset("pets", tmp_path, mirror=template.format(host=server.url.removeprefix("http://")))
    assert "SECRET" not in str(raised.value)
