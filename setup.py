"""Installs `envs/` and `configs/` under names that cannot collide with a user's own folders."""

from setuptools import find_packages, setup

FOLDERS = {"opid": "opid", "opid_envs": "envs", "opid_configs": "configs"}

setup(
    package_dir=FOLDERS,
    packages=[*FOLDERS, *(f"{name}.{sub}" for name, folder in FOLDERS.items() for sub in find_packages(folder))],
    package_data={"": ["**/*.yaml", "**/*.jinja", "**/*.json", "**/*.safetensors", "py.typed"]},
)
