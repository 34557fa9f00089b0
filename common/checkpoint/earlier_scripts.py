"""Tell a user's edit of a script from an upgrade, by the digest that a stored run has recorded."""

from __future__ import annotations

from common import files

# For each shipped script, the SHA-256 of every text that it was released with, and of today's.
SHIPPED_TEXTS = [
    {
        "93cffb065515329d1955e2308b9be5f389903fb7e8344d0e1b9cccd4cf1cd61a",
        "47e3b675c73021c4593dcec2035d4dbbb2f31876bf5f9c90ad5374288b73b3fb",
        "bdd5fe0271735f88bf0b4286f8de52c26626cb7bbe6b16cfcb9048e23d516e8a",
        "7c522e0ef5c92707cffe9e92fac5aaa49e24c7ec7a7f33648946a1cc03ab69a1",
        "e1ea5b653e3c949a159382b1e89a94c732c7c1eaa809744bbe9fff7cf6092648",
    },
    {
        "4908ee64e54c5561cf2a1fe96f56cb8d7199cb07a597e9f03515879145c9bd4d",
        "d6d772f72eed17faad70336cb0b40f8b35429699936e95827d2a37b92dd35dc7",
        "c1b226a64fd7a99114111b33e9212c8c938687f9a1737f361848b41eddf6a637",
    },
    {
        "2fdd7977c15c80cbd8a8d12fca2c1adc6275d2d847bf57061f03769a4cf1d0dc",
        "58a2d83ea67801e4ee68525db0508014de304443d7a2d8f6c581ba344bd87824",
        "9b04cac5983806438ab33ea7f286431426bd05ffa02b556950c9855a7d6a2f56",
        "e96e158d58524368caea9f04d71160d52131fb28d5463afbdecf575a35551e25",
        "4910c0ad7ba4fc92077c0c48de8c2c06b3c645d8eaba4bc1a8c2d18435663db7",
    },
    {
        "704a867d9d08db358b55d998005701868589ec7ed242a07abe4faaa700973353",
        "f09b6ce0fc4595ad7c9ad8d00f6f2bf7b89b7d1e5b1ee35e170636bc808e2526",
        "12c0a5ea9e1a662b7e6d0cc16243d54e8c110b71c8e1389039f05522fbab9396",
        "f23405af88e51513fd82d08660eb4f8635594b46b9219ca9a28fb88215c3a7ce",
    },
    {
        "0d9d1001f1c0a266462fafb3aa9215d08eac2f6284c26726ac1d788963ad071e",
        "ef448fafcbc9cbfd56396d87c75f70c3422340076b4c02b274c1209d592010ce",
        "ea927d07de1f1e1b37eeb692f91d952c2bca8862fc74d3b0949d2450f634fd93",
    },
    {
        "0a773c5fda7a8b1663d528b91a1c5284bcefe299869ff248b811911dbf9912c5",
        "db5bb4587452e632c5f19d22491d1ed84bda1ec59c4dda264047894c75349312",
    },
    {
        "63cd5b4098996d6e12a65c48219bc29ed3c6b02fafc7e97956a947ef3bb43b96",
        "10600393f7e2f1647fa2e88abab03975fc3a14e0ceb83e7b0ed2bb7a5561e116",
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
