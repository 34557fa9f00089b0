"""Tell a user's edit of a script from an upgrade, by the digest that a stored run has recorded."""

from __future__ import annotations

from common import files

# For each shipped script, the SHA-256 of every text that it was released with, and of today's.
SHIPPED_TEXTS = [
    {
        "2fdd7977c15c80cbd8a8d12fca2c1adc6275d2d847bf57061f03769a4cf1d0dc",
        "58a2d83ea67801e4ee68525db0508014de304443d7a2d8f6c581ba344bd87824",
    },
    {
        "93cffb065515329d1955e2308b9be5f389903fb7e8344d0e1b9cccd4cf1cd61a",
        "47e3b675c73021c4593dcec2035d4dbbb2f31876bf5f9c90ad5374288b73b3fb",
        "12f9c23e7386d8026e9ded513cf3bfbfd97c1294a527407cd6191a2c538a3571",
    },
    {
        "4908ee64e54c5561cf2a1fe96f56cb8d7199cb07a597e9f03515879145c9bd4d",
        "d6d772f72eed17faad70336cb0b40f8b35429699936e95827d2a37b92dd35dc7",
        "3a75dc19a162c7592c3d221cd68ee58344a7c8f9825fad193698d533fab7b156",
    },
    {
        "704a867d9d08db358b55d998005701868589ec7ed242a07abe4faaa700973353",
        "f09b6ce0fc4595ad7c9ad8d00f6f2bf7b89b7d1e5b1ee35e170636bc808e2526",
        "12c0a5ea9e1a662b7e6d0cc16243d54e8c110b71c8e1389039f05522fbab9396",
    },
    {
        "0d9d1001f1c0a266462fafb3aa9215d08eac2f6284c26726ac1d788963ad071e",
        "ef448fafcbc9cbfd56396d87c75f70c3422340076b4c02b274c1209d592010ce",
    },
]
# What the changelog's command writes into a copied script, and what stood there. The longer texts come first.
MOVED_IMPORTS = {
    b"imagenet\nfrom tasks.captions import dinov2 as keras_dinov2": b"imagenet, keras_dinov2",
    b"from common.frameworks.keras.weights_files": b"from common.frameworks.keras_files",
    b"from common.frameworks.mindspore.layers": b"from common.frameworks.mindspore_layers",
    b"from tasks.segmentation.timm_encoder": b"from common.frameworks.timm_encoder",
    b"from tasks.captions.features": b"from common.run.features",
    b"from tasks.segmentation": b"from common.tasks.segmentation",
    b"from tasks.captions": b"from common.tasks.captions",
    b"from tasks.text": b"from common.tasks.text",
}


def digest_of(text: bytes) -> str:
    return files.digest(text.replace(b"\r\n", b"\n"))


def is_same_script(stored_digest: str, text: bytes) -> bool:
    """An upgrade from one shipped text to another is no edit, and neither is the changelog's command."""
    digests = {digest_of(text), digest_of(_before_the_move(text))}
    return stored_digest in digests or any(
        stored_digest in texts and digests & texts for texts in SHIPPED_TEXTS
    )


def _before_the_move(text: bytes) -> bytes:
    text = text.replace(b"\r\n", b"\n")
    for now, before in MOVED_IMPORTS.items():
        text = text.replace(now, before)
    return text
