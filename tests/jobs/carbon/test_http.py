import pytest

from greentrain.core.io import http
from tests.jobs.exporters import remotes


def failure(url, **options):
    with pytest.raises(http.RemoteError) as caught:
        http.request("GET", url, {}, **options)
    return caught.value


def test_a_redirect_is_not_followed():
    with remotes.always(302, "", ("Location", "/elsewhere")) as url:
        assert failure(url).status == 302


def test_a_refusal_is_kept_without_its_secrets():
    with remotes.always(429, "slow down, s3cr3t", ("Retry-After", "7")) as url:
        error = failure(url, secrets=["s3cr3t"])
    assert (error.status, error.body, error.retry_seconds) == (429, "slow down, ...", 7)


def test_a_reply_that_is_too_large_is_refused():
    with remotes.always(200, "x" * (1 << 20) + "x") as url:
        assert "over 1 MiB" in str(failure(url, max_bytes=1 << 20))


def test_a_malformed_url_is_not_quoted():
    assert "s3cr3t" not in str(failure("http://127.0.0.1:s3cr3t/"))
