"""TLS and a key from the environment, as `serve run` sets them up."""

import pytest
import trustme

import rollgraph
from benchmarks.server import serve_run
from rollgraph import Unauthorized, Unavailable


@pytest.mark.extended
def test_serve_run_with_tls_and_a_key_from_the_environment(tiny, tmp_path, monkeypatch):
    authority, pem = trustme.CA(), str(tmp_path / "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("ROLLGRAPH_API_KEY", "secret")
    with serve_run({"ssl_certfile": pem, "ssl_keyfile": pem}, model=tiny.source) as server:
        url = server.url.replace("http:", "https:")
        with pytest.raises(Unavailable, match="not trusted"):
            rollgraph.connect(url, timeout_s=300)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        with rollgraph.connect(url, timeout_s=300) as client:
            assert client.publish(tiny.adapter(1)) == 1
        with pytest.raises(Unauthorized):
            rollgraph.connect(url, api_key="wrong")
        assert "guarded by ROLLGRAPH_API_KEY" in server.log()
        assert "secret" not in server.log()
