import pytest

from greentrain import SettingError
from greentrain.settings import Settings


def parsed(name, value):
    return getattr(Settings.parse({name: value}), name)


@pytest.mark.parametrize(
    ("given", "address"),
    [
        (9477, "127.0.0.1:9477"),
        (":9000", "127.0.0.1:9000"),
        (True, "127.0.0.1:9477"),
        (" 0.0.0.0:0 ", "0.0.0.0:0"),
        ("http://localhost:9477/metrics", "localhost:9477"),
        ("[::1]:9477", "[::1]:9477"),
        ("off", "None"),
        (False, "None"),
    ],
)
def test_an_address_is_on_loopback_unless_it_says_otherwise(given, address):
    assert str(parsed("prometheus", given)) == address


@pytest.mark.parametrize(
    "given", ["localhost", "1", "host:99999", "1.2.3:9477", "::1:9477", "a b:9477", "9477.0", ""]
)
def test_a_bad_address_is_refused(given):
    with pytest.raises(SettingError, match=r"^prometheus: "):
        parsed("prometheus", given)


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("gateway:9091", "http://gateway:9091"),
        (
            "HTTPS://me:p%40ss@gateway.example.org/push/",
            "https://me:p%40ss@gateway.example.org/push",
        ),
        ("http://[::1]:9091", "http://[::1]:9091"),
    ],
)
def test_urls_as_people_type_them(given, url):
    assert parsed("pushgateway", given) == url


@pytest.mark.parametrize("name", ["pushgateway", "grafana"])
@pytest.mark.parametrize(
    "given",
    [
        "ftp://u:secret@host",
        "http://u:secret@host:port",
        "http://u:secret@",
        "http://u:secret@host/?x=1",
        "http://u:secret@ho st",
        "http://[secret",
        9091,
        True,
        pytest.param("http://" + "a" * 10**6, id="long"),
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(name, given):
    with pytest.raises(SettingError, match=f"^{name}: should") as refusal:
        parsed(name, given)
    assert "secret" not in str(refusal.value)


def test_a_password_cannot_reach_the_ledger():
    assert Settings.parse({"pushgateway": "http://u:secret@host"}).public() == {}
    with pytest.raises(SettingError, match="GREENTRAIN_GRAFANA_TOKEN"):
        parsed("grafana", "http://u:secret@host")


def test_lingering_is_limited():
    assert [parsed("prometheus_linger", value) for value in (0, "30s")] == [0, 30]
    with pytest.raises(SettingError, match="limit"):
        parsed("prometheus_linger", "1h")
