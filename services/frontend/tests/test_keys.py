"""Whose prefix cache a request uses. Engines keep apart the requests whose salts differ."""

import hashlib

KEYS = {"api_key": ("alice-key", "bob-key")}


def salt(frontend, key, **fields):
    frontend.engine.requests.clear()
    frontend.http.headers["Authorization"] = f"Bearer {key}"
    assert frontend.post(prompt="a", n=2, **fields).status_code == 200
    frontend.wait_until(lambda: len(frontend.engine.requests) == 2)
    (shared,) = {request.cache_salt for request in frontend.engine.requests}
    return shared


def test_each_key_has_its_own_cache_at_every_frontend(start_frontend):
    first = start_frontend(http=KEYS)
    alice, bob = salt(first, "alice-key"), salt(first, "bob-key")
    chosen = [salt(first, "bob-key", cache_salt=each) for each in (alice, "alice-key", "x")]
    assert len({"", alice, bob, salt(first, "alice-key", cache_salt="x"), *chosen}) == 7
    assert salt(first, "alice-key", stream=True) == alice
    assert "alice" not in alice and alice != hashlib.sha256(b"alice-key").hexdigest()
    assert salt(start_frontend(http={"api_key": ("bob-key",)}), "bob-key") == bob
    other_fleet = start_frontend(http=KEYS, fleet={"fleet_secret": "s" * 16})
    assert salt(other_fleet, "bob-key") != bob


def test_the_operator_can_let_keys_share(start_frontend):
    frontend = start_frontend(http=KEYS | {"share_prefix_cache": True})
    assert salt(frontend, "alice-key") == salt(frontend, "bob-key") == ""
    assert salt(frontend, "bob-key", cache_salt="x") == "x"
