"""A stand-in for Huawei's moxing, which cannot be installed. Buckets are folders under MOXING_ROOT."""

from moxing import file  # noqa: F401
