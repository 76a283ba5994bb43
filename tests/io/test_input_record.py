"""The name and date of the input in stores and results."""

import functools
import http.server
import os
import threading

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

import distfactor
from distfactor.io.input_record import get_input_name
from distfactor.storage.filesystems.store_errors import redact_urls
from tests.support import generate_planted_edges

MODIFIED_TIME = 1_700_000_000
MODIFIED_TEXT = "2023-11-14T22:13:20+00:00"


class SignedURLHandler(http.server.SimpleHTTPRequestHandler):
    """Serves a file only if the query contains the expected key, and ignores the rest of the query."""

    def send_head(self):
        return super().send_head() if "key=secret" in self.path else self.send_error(404)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/data/why?.csv", "data/why?.csv"),
        ("/data/edges/", "edges"),
        ("/data/edges/**/*.csv", "edges/**/*.csv"),
        ("s3://bucket/events/day={date}/hour=3", "events/day={date}/hour=3"),
        ("s3://bucket", "bucket"),
        ("sample://day={date}", "sample://day={date}"),
        ("/data/caf\udce9.csv", "caf?.csv"),
        ("s3://bucket/edges.csv?versionId=secret", "edges.csv"),
        ("https://user:secret@host", "host"),
        ("https://secret@host/edges.csv#secret", "edges.csv"),
        ("https://user:se;cr@et@host/edges.csv;session=secret", "edges.csv"),
        ("https://host:8000/edges.csv?user=a@b&signature=x/secret and more", "edges.csv"),
        ("zip://*.csv::https://user:secret@host/edges.zip?secret", "edges.zip"),
        ("sales.edges in catalog main", "sales.edges in catalog main"),
    ],
)
def test_input_name_has_no_directories_or_secrets(path, expected):
    assert get_input_name(path) == expected


@pytest.mark.parametrize("host", ["host:8000", "[::1]:8000", "host"])
@pytest.mark.parametrize("credentials", ["", "user:secret@"])
def test_redaction_removes_query_that_contains_at_sign(host, credentials):
    assert redact_urls(f"at https://{credentials}{host}/x?user=a@b&key=secret too") == f"at https://{host}/x too"


def test_name_and_date_pass_through_filters_and_stores_to_results(tmp_path):
    generate_planted_edges().to_parquet(tmp_path / "links.parquet")
    os.utime(tmp_path / "links.parquet", (MODIFIED_TIME, MODIFIED_TIME))
    distfactor.read_graph(tmp_path / "links.parquet", k_core=2).save(tmp_path / "store")
    distfactor.svd(tmp_path / "store", 2).save(tmp_path / "out")
    expected_record = {"name": "links.parquet", "modified": MODIFIED_TEXT}
    assert distfactor.load(tmp_path / "out").summary["graph"]["input"] == expected_record
    assert distfactor.svd(np.ones((3, 3)), 1).summary["graph"]["input"] is None


@pytest.mark.parametrize("name", ["table.csv", "matrix.mtx"])
def test_tables_and_matrix_files_record_their_input(name, tmp_path, rng):
    values = rng.random((20, 4))
    if name == "table.csv":
        pd.DataFrame(values, columns=list("abcd")).to_csv(tmp_path / name, index=False)
    else:
        scipy.io.mmwrite(tmp_path / name, scipy.sparse.coo_array(values))
        assert distfactor.read_graph(tmp_path / name).facts.input_record["name"] == name
    os.utime(tmp_path / name, (MODIFIED_TIME, MODIFIED_TIME))
    result = distfactor.sparse_pca(tmp_path / name, 1, nonzeros=2)
    assert result.summary["input"] == {"name": name, "modified": MODIFIED_TEXT}


def test_signed_url_leaves_no_secret_in_store_result_or_view(tmp_path, caplog):
    generate_planted_edges().to_csv(tmp_path / "links.csv", index=False)
    handler = functools.partial(SignedURLHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, caplog.at_level("INFO", "distfactor"):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            url = f"http://user:secret@127.0.0.1:{server.server_port}/links.csv?user=a@b&key=secret"
            graph = distfactor.read_graph(url).save(tmp_path / "store")
        finally:
            server.shutdown()
    result = distfactor.svd(graph, 2)
    result.save(tmp_path / "out")
    assert result.summary["graph"]["input"]["name"] == "links.csv"
    texts = [caplog.text, result._repr_html_(), *(file.read_text() for file in tmp_path.glob("*/*.json"))]
    assert len(texts) == 4 and not any("secret" in text for text in texts)
