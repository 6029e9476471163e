"""What torch.save has written since torch 1.6: a zip of one pickle and the raw storages."""

from tffs.checkpoints.formats.index import Index, Malformed, Piece
from tffs.checkpoints.formats.torch.objects import Storage, TensorFinder
from tffs.checkpoints.formats.torch.pickles import MAX_PICKLE_BYTES, Unpickler
from tffs.checkpoints.formats.zip_directory import Archive
from tffs.checkpoints.names import quoted
from tffs.core import paths


def read_archive(archive: Archive) -> Index:
    members = archive.members
    pickles = [name for name in members if name.rpartition("/")[2] == "data.pkl"]
    if not pickles:
        raise Malformed("its zip archive has no data.pkl")
    root = min(pickles, key=len).removesuffix("data.pkl")
    unpickler = Unpickler(archive.read(members[root + "data.pkl"], MAX_PICKLE_BYTES))
    saved = unpickler.load()
    order = members.get(root + "byteorder")
    big_endian = order is not None and archive.read(order, 16) == b"big"
    archive.find_data(
        [member for name, member in members.items() if name.startswith(root + "data/")]
    )

    def locate(storage: Storage) -> Piece:
        member = members.get(f"{root}data/{storage.key}")
        if member is None:
            raise Malformed(f"its storage {quoted(storage.key)} is missing from the archive")
        if member.file_size != storage.nbytes:
            raise Malformed(f"its storage has {member.file_size:,} bytes, not {storage.nbytes:,}")
        return archive.piece(member, shape=())

    index = Index("torch", archive.source.url, {})
    stem = paths.basename(index.url).rsplit(".", 1)[0]
    TensorFinder(index, locate, unpickler.operations, big_endian).find(saved, stem)
    return index
