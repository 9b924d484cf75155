"""Packaging. The frontend's bundle is committed, so installing never needs Node."""

from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="ddp-buckets-plugin",
    version="0.1.0",
    description="A TensorBoard tab for DistributedDataParallel buckets, communication and per-rank GPU memory",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["ddp_buckets_plugin", "ddp_buckets_plugin.*"]),
    package_data={
        "ddp_buckets_plugin": ["py.typed", "static/*", "examples/**/*", "records/*.proto"],
    },
    install_requires=[
        "fsspec>=2024.2",
        "isal>=1.6; platform_machine in 'x86_64 AMD64 aarch64 arm64'",
        "msgspec>=0.19",
        "numpy>=1.24",
        "platformdirs>=3",
        "protobuf>=6.31.1",
        "rich>=13",
        "tensorboard>=2.21",
    ],
    extras_require={
        "recorder": ["torch", "nvidia-ml-py"],
        "profiler": ["torch-tb-profiler==0.4.3"],
        "cluster": ["dask[distributed]"],
        "s3": ["s3fs"],
        "gcs": ["gcsfs"],
    },
    entry_points={
        "console_scripts": ["ddp-buckets = ddp_buckets_plugin.cli.main:main"],
        "tensorboard_plugins": ["ddp_buckets = ddp_buckets_plugin.server.loader:DdpBucketsLoader"],
    },
)
