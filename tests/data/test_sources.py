import os
import shutil
from unittest import mock

import datasets
import pytest

from credal_megatron.config import Config, DataConfig, TrainConfig
from credal_megatron.data.corpus import load_corpus
from credal_megatron.data.readers import Documents, read_rows
from credal_megatron.data.sampling import plan_samples
from credal_megatron.data.sources import find_files, list_training_sources, list_validation_sources
from credal_megatron.errors import DataError
from tests.runs import write_documents


@pytest.fixture
def hub(tmp_path, monkeypatch, write_jsonl):
    """The real `datasets`, resolving a local copy of a data set's repository."""
    repository = tmp_path / "repository"
    write_jsonl(repository / "en" / "train.jsonl", ["0012", "2024-01-02"])
    write_jsonl(repository / "en" / "test.jsonl", ["held out"])
    write_jsonl(repository / "de" / "train.jsonl", ["Hallo"])
    (repository / "README.md").write_text(
        "---\nconfigs:\n- {config_name: en, data_dir: en}\n- {config_name: de, data_dir: de}\n---\n"
    )
    load = datasets.load_dataset_builder
    fake = mock.Mock(side_effect=lambda _, subset, revision: load(str(repository), subset))
    monkeypatch.setattr(datasets, "load_dataset_builder", fake)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return fake


def test_a_folder_gives_its_data_files_in_order(tmp_path, prepared):
    folder = tmp_path / "data[1]"
    (folder / "a").mkdir(parents=True)
    for name in ["b.TXT", "a/z.jsonl.gz", "README.md", ".hidden.txt", "photo.png"]:
        (folder / name).touch()
    shutil.copytree(prepared, folder / "prepared")
    assert [os.path.relpath(file, folder) for file in find_files(str(folder))] == ["a/z.jsonl.gz", "b.TXT"]


def test_a_glob_gives_each_file_once(tmp_path, write_jsonl):
    files = [write_jsonl(tmp_path / name, ["a"]) for name in ["a.jsonl", "b/c.jsonl"]]
    assert find_files(f"{tmp_path}/**") == files
    assert find_files(f"{tmp_path}/*.jsonl") == files[:1]


def test_unusable_paths_are_named(tmp_path, prepared):
    with pytest.raises(DataError, match=r"holds no \.txt"):
        find_files(str(tmp_path))
    (tmp_path / "a.xlsx").touch()
    with pytest.raises(DataError, match=r"a\.xlsx has an unknown format"):
        find_files(str(tmp_path / "a.xlsx"))
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(DataError, match="is a pipe"):
        find_files(str(tmp_path / "pipe"))
    with pytest.raises(DataError, match="already tokenized"):
        find_files(str(prepared))


def test_a_mistyped_path_never_reaches_the_hub(hub):
    with pytest.raises(DataError, match="No file or folder matches 'owner/name'"):
        find_files("owner/name")
    hub.assert_not_called()


@pytest.mark.parametrize(
    ("options", "expected"),
    [("subset=en", ["0012", "2024-01-02"]), ("subset=en&split=test", ["held out"]), ("subset=de", ["Hallo"])],
)
def test_hub_subsets_and_splits(hub, options, expected):
    files = find_files(f"hf://datasets/owner/name?{options}&revision=abc")
    assert list(Documents(files, "text")) == expected
    hub.assert_called_once_with("owner/name", mock.ANY, revision="abc")
    assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS


@pytest.mark.parametrize(
    ("options", "message"),
    [("", "Cannot open.*'de'"), ("?subset=en&split=dev", "train, test"), ("?config=en", "Cannot understand")],
)
def test_hub_mistakes_list_the_choices(hub, options, message):
    with pytest.raises(DataError, match=message) as caught:
        find_files(f"hf://datasets/owner/name{options}")
    assert "\n" not in str(caught.value)


def create_files(directory, names):
    for name in names.split():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def list_names(sources, directory):
    return " ".join(os.path.relpath(file, directory) for source in sources for file in source.files)


@pytest.mark.parametrize("pattern", ["", "/*"])
def test_no_shard_is_skipped_silently(tmp_path, pattern):
    create_files(tmp_path, "a.txt b.jsonl.zstd c.gz part-0 README.md _SUCCESS SHA256SUMS download.sh")
    assert [os.path.basename(file) for file in find_files(f"{tmp_path}{pattern}")] == [
        "a.txt",
        "b.jsonl.zstd",
        "c.gz",
        "part-0",
    ]
    create_files(tmp_path, "d.jsonl.lz4 e.jsonl.1")
    with pytest.raises(DataError, match=r"d\.jsonl\.lz4, .*e\.jsonl\.1 have an unknown format"):
        find_files(f"{tmp_path}{pattern}")


def test_a_saved_dataset_dict_gives_its_shards_by_split(tmp_path):
    train = datasets.Dataset.from_dict({"id": [1, 2, 3], "text": ["0012", "b", "c"]})
    splits = datasets.DatasetDict(train=train, test=datasets.Dataset.from_dict({"text": ["held out"]}))
    splits.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    shutil.copy(tmp_path / "train/data-00000-of-00002.arrow", tmp_path / "train/cache-0a1b.arrow")
    data = DataConfig(train=str(tmp_path), validation=str(tmp_path))
    [train_source], [validation_source] = list_training_sources(data), list_validation_sources(data)
    assert list(Documents(train_source.files, "text")) == ["0012", "b", "c"]
    assert list(read_rows(validation_source.files[0], frozenset({"text"}))) == [
        (f"{tmp_path}/test/data-00000-of-00001.arrow, row 1", {"text": "held out"})
    ]
    (tmp_path / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(DataError, match=r"lacks data-00001-of-00002\.arrow"):
        find_files(str(tmp_path))


@pytest.mark.parametrize("pattern", ["", "/**"])
@pytest.mark.parametrize(
    ("training_names", "other_names"),
    [
        ("extra.csv train-00000-of-00001.parquet", "test-00000-of-00001.parquet dev.csv validation-0.csv"),
        ("wiki_train.jsonl.gz", "wiki_val.jsonl.gz ood_german.jsonl.gz"),
        ("ptb.train.txt", "ptb.valid.txt ptb.test.txt"),
        ("train/a.txt train/blood_test.txt", "test/a.txt val/train_station.txt"),
        ("training_data/train.csv z.csv", "training_data/Test.csv"),
        ("a.txt b.txt blood_test.txt c.txt d.txt e.txt wiki_train.txt", "wiki_test.txt"),
        ("contest.jsonl latest.jsonl train.jsonl", ""),
        ("test-0.jsonl test-1.jsonl", ""),
        ("training_data_train.jsonl", "training_data_val.jsonl training_data_test.jsonl"),
        ("test_corpus_train.jsonl", "test_corpus_test.jsonl"),
        ("alpaca_training_set.jsonl", "alpaca_training_set_eval.jsonl"),
        ("train.jsonl", "held_out.jsonl testdata.jsonl hold-out.csv evals.csv x_validate.csv train.eval.csv"),
        ("pretrain.jsonl", "test.jsonl validation.jsonl"),
        ("shard-0.jsonl", "test/0.jsonl val_data/0.jsonl"),
        ("wiki.txt", "wiki_test.txt"),
        ("a.txt blood_test.txt", ""),
        ("train/unit_testing.jsonl train/web.jsonl", "train/web_val.jsonl"),
    ],
)
def test_training_omits_the_other_splits(tmp_path, caplog, training_names, other_names, pattern):
    caplog.set_level("INFO")
    create_files(tmp_path, f"{training_names} {other_names}")
    assert list_names(list_training_sources(DataConfig(train=f"{tmp_path}{pattern}")), tmp_path) == training_names
    assert all(name in caplog.text for name in other_names.split())
    assert ("blood_test.txt" in caplog.text) == ("blood_test.txt" in training_names)


def test_training_omits_validation_and_foreign_files_under_any_path(tmp_path):
    create_files(tmp_path, "data/a.csv data/b.csv data/c/d.csv")
    (tmp_path / "link.csv").symlink_to(tmp_path / "data/b.csv")
    data = DataConfig(train=f"{tmp_path}/data", validation=f"{tmp_path}/link.csv", foreign=f"{tmp_path}/data/c")
    assert list_names(list_training_sources(data), tmp_path) == "data/a.csv"

    data = DataConfig(train=f"{tmp_path}/data/a.csv", validation=f"{tmp_path}/data/*.csv")
    assert list_names(list_validation_sources(data), tmp_path) == "data/b.csv"

    data = DataConfig(train=f"{tmp_path}/data/c", validation=f"{tmp_path}/data")
    with pytest.raises(DataError, match="overlap"):
        list_names(list_training_sources(data), tmp_path)


def test_a_released_run_keeps_its_files(tmp_path):
    create_files(tmp_path, "a.jsonl.zstd b.xlsx part-0 test.csv train.csv")
    data = DataConfig(train=str(tmp_path), validation=f"{tmp_path}/test.csv", legacy_files=True)
    assert list_names(list_training_sources(data), tmp_path) == "test.csv train.csv"


@pytest.mark.parametrize("names", ["train.jsonl test_from_train.jsonl", "cooking.jsonl software-testing.jsonl"])
def test_an_ambiguous_split_is_refused_by_name(tmp_path, names):
    create_files(tmp_path, names)
    training_name, ambiguous_name = names.split()
    with pytest.raises(DataError, match=f"split of .*{ambiguous_name}"):
        list_names(list_training_sources(DataConfig(train=str(tmp_path))), tmp_path)
    data = DataConfig(train=str(tmp_path), validation=str(tmp_path / ambiguous_name))
    assert list_names(list_training_sources(data), tmp_path) == training_name


def test_a_validation_directory_is_filtered_only_if_it_has_training_files(tmp_path):
    create_files(tmp_path, "a.csv val/b.csv")
    assert list_names(list_validation_sources(DataConfig(validation=str(tmp_path))), tmp_path) == "a.csv val/b.csv"
    data = DataConfig(train=str(tmp_path), validation=str(tmp_path))
    assert list_names([*list_training_sources(data), *list_validation_sources(data)], tmp_path) == "a.csv val/b.csv"


def test_a_file_named_for_training_and_validation_is_only_validated_on(tmp_path):
    create_files(tmp_path, "a.csv b.csv")
    data = DataConfig(train=[f"{tmp_path}/a.csv", f"{tmp_path}/b.csv"], validation=f"{tmp_path}/./b.csv")
    assert list_names(list_training_sources(data), tmp_path) == "a.csv"
    data.train = data.train[1:]
    with pytest.raises(DataError, match=r"b\.csv is also in data\.validation"):
        list_training_sources(data)
    data.train_on_validation_rows = True
    assert list_names(list_training_sources(data), tmp_path) == "b.csv"


def test_a_linked_file_is_read_once_and_keeps_its_split(tmp_path):
    create_files(tmp_path, "2024/a.csv test/b.csv")
    for name, target in {"latest": "2024", "all": "test", "self": ".", "2024/parent": ".."}.items():
        (tmp_path / name).symlink_to(target)
    assert list_names(list_training_sources(DataConfig(train=str(tmp_path))), tmp_path) == "2024/a.csv"


def test_data_formats_are_read_and_omitted_files_are_logged(tmp_path, caplog):
    caplog.set_level("INFO")
    omitted_names = ".hidden.txt LICENSE.txt dataset_info.json irc.log main.py"
    create_files(tmp_path, f"license.jsonl readme.csv {omitted_names}")
    assert list(map(os.path.basename, find_files(str(tmp_path)))) == ["license.jsonl", "readme.csv"]
    assert all(text in caplog.text for text in ("left out 5 ", *omitted_names.split()))


@pytest.mark.parametrize("pattern", ["*.bin", "*.idx", "*"])
def test_a_glob_of_token_files_gives_one_source_for_each(tmp_path, pattern):
    (tmp_path / "tokens").mkdir()
    for name, length in {"tokens/a": 100, "tokens/b": 300, "tokens/c": 50, "tokens/test": 50, "other": 50}.items():
        write_documents(tmp_path / name, [length])
    train = [f"{tmp_path}/tokens/{pattern}", f"{tmp_path}/other", f"{tmp_path}/tokens/c.bin"]
    data = DataConfig(train=train, weights=[4, 4, 1], validation=f"{tmp_path}/tokens/c")
    corpus = load_corpus(data, 2**16, tmp_path / "cache")
    assert [file.paths[0].stem for file in corpus.train] == ["a", "b", "other"]
    samples = plan_samples(corpus, Config(data=data, train=TrainConfig(seq_length=8)))
    assert samples.train.count_by_source(800) == pytest.approx([100, 300, 400], abs=2)
    with pytest.raises(DataError, match="No file or folder matches"):
        load_corpus(DataConfig(train=f"{tmp_path}/absent/{pattern}"), 2**16, tmp_path / "cache")
