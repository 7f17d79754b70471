"""A link brings no file from outside the source into the output."""

import os
import shutil

import pytest

import fastconv
from tests.support.checkpoints import contents
from tests.support.command import refusal
from tests.support.models import write_adapter, write_llama


@pytest.fixture
def source(tmp_path):
    write_llama(tmp_path / "source")
    (tmp_path / "private").mkdir()
    (tmp_path / "private/key").write_text("secret")
    return tmp_path / "source"


def test_a_paper_that_leads_outside_is_left_behind(source, tmp_path):
    (source / "LICENSE").symlink_to("../private/key")
    assert "outside the source" in fastconv.convert(source, tmp_path / "out", "hf").dropped["LICENSE"]
    assert b"secret" not in contents(tmp_path / "out").values()


@pytest.mark.parametrize("name", ["tokenizer.model", "modeling_x.py", "additional_chat_templates", "1_Pooling"])
def test_a_needed_file_that_leads_outside_is_refused(name, source):
    (source / "modules.json").write_text('[{"path": "1_Pooling"}]')
    (source / name).symlink_to("../private/key" if "." in name else "../private")
    assert "private/key, outside the source" in refusal(source)


def test_an_adapters_links_count_too(source, tmp_path):
    (write_adapter(tmp_path / "adapter") / "tokenizer.model").symlink_to("../private/key")
    assert "outside the source" in refusal(source, lora=tmp_path / "adapter")


@pytest.mark.parametrize("place", ["source/.data", "hub/models--a--b/blobs", "hub/blobs/4f"])
def test_links_within_the_source_and_to_a_hub_caches_blobs_are_followed(place, source, tmp_path):
    (tmp_path / "hub/models--a--b").mkdir(parents=True)
    (tmp_path / place).mkdir(parents=True)
    (tmp_path / place / "4f2a").write_text("pieces")
    (source / "tokenizer.model").symlink_to(tmp_path / place / "4f2a")
    fastconv.convert(source, tmp_path / "out", "hf")
    assert contents(tmp_path / "out")["tokenizer.model"] == b"pieces"


def test_a_folder_of_links_to_a_model_is_that_model(source, tmp_path):
    (source / "tokenizer.model").write_text("pieces")
    fastconv.convert(shutil.copytree(source, tmp_path / "links", copy_function=os.symlink), tmp_path / "out", "hf")
    assert contents(tmp_path / "out")["tokenizer.model"] == b"pieces"
