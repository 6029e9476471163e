"""A local file's stat."""

import os
import stat

from tffs.core.stat import Stat


def version_of(found: os.stat_result) -> str:
    return f"{found.st_ino}-{found.st_mtime_ns}-{found.st_size}"


def describe(path: str, found: os.stat_result, *, is_link: bool = False) -> Stat:
    is_dir = stat.S_ISDIR(found.st_mode)
    return Stat(
        path,
        size=0 if is_dir else found.st_size,
        is_dir=is_dir,
        mtime_ns=found.st_mtime_ns,
        version=version_of(found),
        is_link=is_link,
        details={
            "created": found.st_ctime,
            "mode": found.st_mode,
            "uid": found.st_uid,
            "gid": found.st_gid,
            "ino": found.st_ino,
            "nlink": found.st_nlink,
        },
    )
