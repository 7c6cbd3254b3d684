"""Downloads a model's files from the Hugging Face hub, or finds them in the hub's cache.

Files are fetched by name, as transformers fetches them. `snapshot_download` needs a listing that some mirrors lack, and
waits without end on a dead network.
"""

import logging
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sqs_core.errors import ModelError

_log = logging.getLogger(__name__)

_TIMEOUT_S = 60
_CACHED_TIMEOUT_S = 3  # Where a cached copy can serve.
_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository."""

    repository: str
    branch: str
    folder: Path  # models--OWNER--NAME/snapshots/COMMIT, in the hub's cache.
    names: list[str]  # Of its files. With no answer from the hub, these are the cached ones.
    failure: str = ""  # Why there was no answer.

    @property
    def commit(self) -> str:
        return self.folder.name

    def download(self, names: Iterable[str]) -> None:
        from huggingface_hub import hf_hub_download

        missing = [name for name in names if not (self.folder / name).is_file()]
        if missing and self.failure:
            raise ModelError(self.failure)
        with _explained(self.repository), ThreadPoolExecutor(8) as pool:
            list(pool.map(partial(hf_hub_download, self.repository, revision=self.commit), missing))
        # The library notes a branch's commit, for use offline, only when it is asked for files by the branch.
        ref = self.folder.parents[1] / "refs" / self.branch
        with suppress(OSError):  # The cache may be read-only.
            self.folder.mkdir(parents=True, exist_ok=True)
            if _cached_commit(self.folder.parents[1], self.branch) != self.commit:
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(self.commit, encoding="ascii")


def open_snapshot(repository: str, branch: str) -> Snapshot:
    """The branch's latest commit or, if the hub cannot say, the cached one. It downloads no file."""
    from huggingface_hub.constants import HF_HUB_CACHE

    if ".." in branch or not re.fullmatch(r"\w[\w./+-]*", branch):  # It comes from an adapter, and names a file.
        raise ModelError(f"{branch!r} is not a branch, a tag or a commit of {repository}")
    cache = Path(HF_HUB_CACHE).expanduser() / f"models--{repository.replace('/', '--')}"
    cached = _cached_commit(cache, branch)
    try:
        commit, names = _ask(repository, branch, _CACHED_TIMEOUT_S if cached else _TIMEOUT_S)
    except ModelError as error:
        if not cached:
            raise
        folder = cache / "snapshots" / cached
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        return Snapshot(repository, branch, folder, names, str(error))
    return Snapshot(repository, branch, cache / "snapshots" / commit, names)


def has_new_commit(commits: Mapping[str, str]) -> bool:
    """`commits` is by REPOSITORY@BRANCH. A hub that gives no answer has none."""
    with suppress(ModelError):
        for name, commit in commits.items():
            repository, _, branch = name.partition("@")
            if _ask(repository, branch, _CACHED_TIMEOUT_S)[0] != commit:
                return True
    return False


def log_commits(commits: Mapping[str, str]) -> None:
    for name, commit in commits.items():
        _log.info("from the hub", extra={"fields": {"model": name, "commit": commit}})


def _cached_commit(cache: Path, branch: str) -> str | None:
    with suppress(OSError, ValueError):
        commit = branch if _COMMIT.fullmatch(branch) else (cache / "refs" / branch).read_text(encoding="ascii")
        return commit if _COMMIT.fullmatch(commit) and (cache / "snapshots" / commit).is_dir() else None
    return None


def _ask(repository: str, branch: str, timeout_s: float) -> tuple[str, list[str]]:
    """The latest commit and its files. A socket's timeout does not cover DNS, hence the thread."""
    from huggingface_hub import model_info

    answer = Future[Any]()

    def ask() -> None:
        try:
            answer.set_result(model_info(repository, revision=branch, timeout=timeout_s))
        except Exception as error:
            answer.set_exception(error)

    with _explained(repository):
        threading.Thread(target=ask, daemon=True).start()
        info = answer.result(timeout_s)
    if not _COMMIT.fullmatch(str(info.sha)) or not info.siblings:
        raise ModelError(f"the hub lists no commit and files for {repository}: check HF_ENDPOINT")
    return info.sha, [each.rfilename for each in info.siblings]


@contextmanager
def _explained(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        yield
    except errors.HFValidationError:
        raise ModelError(f"{model} is neither a folder nor a Hugging Face model id") from None
    except errors.GatedRepoError:
        raise ModelError(f"{model} is gated: accept its licence on huggingface.co, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(
            f"{model} is not a folder, and the hub has no such model for you: "
            "check the spelling, or run `hf auth login` if it is private"
        ) from None
    except Exception as error:  # Each version has another HTTP library.
        if (response := getattr(error, "response", getattr(error.__cause__, "response", None))) is not None:
            url = re.sub(r"(?<=//)[^/]*@|\?.*", "", str(response.url))  # With no password or signature.
            raise ModelError(f"{model} is not cached, and the hub answered {response.status_code} for {url}") from None
        if isinstance(error, OSError) and error.errno:
            raise ModelError(f"cannot download {model}: {error}") from None
        raise ModelError(f"{model} is not cached, and the hub is out of reach: check the network") from error
