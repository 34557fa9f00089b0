"""Tell a user's edit of a script from an upgrade, by the digest that a stored run has recorded."""

from __future__ import annotations

from common import files

# For each shipped script, the SHA-256 of every text that it was released with.
SHIPPED_TEXTS = [
    {
        "93cffb065515329d1955e2308b9be5f389903fb7e8344d0e1b9cccd4cf1cd61a",
        "47e3b675c73021c4593dcec2035d4dbbb2f31876bf5f9c90ad5374288b73b3fb",
    },
    {
        "4908ee64e54c5561cf2a1fe96f56cb8d7199cb07a597e9f03515879145c9bd4d",
        "d6d772f72eed17faad70336cb0b40f8b35429699936e95827d2a37b92dd35dc7",
    },
    {
        "2fdd7977c15c80cbd8a8d12fca2c1adc6275d2d847bf57061f03769a4cf1d0dc",
        "58a2d83ea67801e4ee68525db0508014de304443d7a2d8f6c581ba344bd87824",
    },
    {
        "704a867d9d08db358b55d998005701868589ec7ed242a07abe4faaa700973353",
        "f09b6ce0fc4595ad7c9ad8d00f6f2bf7b89b7d1e5b1ee35e170636bc808e2526",
    },
    {
        "0d9d1001f1c0a266462fafb3aa9215d08eac2f6284c26726ac1d788963ad071e",
        "ef448fafcbc9cbfd56396d87c75f70c3422340076b4c02b274c1209d592010ce",
    },
]


def digest_of(text: bytes) -> str:
    return files.digest(text.replace(b"\r\n", b"\n"))


def is_same_script(stored_digest: str, text: bytes) -> bool:
    """An upgrade from one shipped text to another is no edit."""
    digests = {stored_digest, digest_of(text)}
    return len(digests) == 1 or any(digests <= texts for texts in SHIPPED_TEXTS)
