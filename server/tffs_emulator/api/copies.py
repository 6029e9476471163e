"""The JSON API's calls that make an object out of others: copy, rewrite, move and compose."""

from tffs_emulator.api.acls import object_acl
from tffs_emulator.api.messages import Reply, Request
from tffs_emulator.api.objects import describe_for, object_reply
from tffs_emulator.errors import ApiError, invalid, required
from tffs_emulator.store.conditions import Conditions
from tffs_emulator.store.objects import StoredObject, Target
from tffs_emulator.store.rules import new_object_fields
from tffs_emulator.store.sessions import Session
from tffs_emulator.values import Json, expect, parse_bool, parse_int

_MAX_COMPOSE_SOURCES = 32
_OLD_COMPONENT_LIMIT = 1024
_MIB = 1 << 20
_DEFAULT_REWRITE_STEP = 1024 * _MIB
_NEVER_COPIED = (
    "acl",
    "temporaryHold",
    "eventBasedHold",
    "retention",
    "storageClass",
    "kmsKeyName",
)


def copied_fields(source: StoredObject) -> Json:
    fields = new_object_fields(source.resource)
    return {key: value for key, value in fields.items() if key not in _NEVER_COPIED}


async def copy_object(request: Request) -> Reply:
    given = await request.json()
    source = _source(request)
    target = _copy_target(request, source, given)
    return object_reply(request, request.store.objects.copy(source, target))


async def move_object(request: Request) -> Reply:
    if request.source_name == request.name:
        raise invalid("The source and destination of a move must have different names.")
    if "storage.objects.move" not in request.controls.access.granted:
        request.controls.access.require("objects.get", "objects.delete")
    source = request.store.objects.get(
        request.bucket, request.source_name, conditions=request.conditions("ifSource")
    )
    fields = new_object_fields(source.resource)
    target = Target(request.bucket, request.name, fields, request.conditions())
    return object_reply(request, request.store.objects.copy(source, target, consume=True))


async def rewrite_object(request: Request) -> Reply:
    given = await request.json()
    store = request.store
    step = request.number("maxBytesRewrittenPerCall")
    if step and step % _MIB:
        raise invalid("maxBytesRewrittenPerCall must be a multiple of 1048576.")
    if token := request.query.get("rewriteToken"):
        session, done = _resume_rewrite(request, token)
        source = store.objects.get(*session.state["source"])
        target, step = session.target, session.state["step"]
    else:
        session, done = None, 0
        source = _source(request)
        target = _copy_target(request, source, given)
        step = (step or _DEFAULT_REWRITE_STEP) if _moves_bytes(request, source, target) else None
    done = min(done + step, source.size) if step else source.size
    progress = {
        "kind": "storage#rewriteResponse",
        "totalBytesRewritten": str(done),
        "objectSize": str(source.size),
        "done": done == source.size,
    }
    if done == source.size:
        written = store.objects.copy(source, target)
        return request.reply(progress | {"resource": describe_for(request, written.resource)})
    if not session:
        store.objects.check_target(target)
        pinned = (request.source_bucket, request.source_name, int(source.resource["generation"]))
        session = store.sessions.start("rewrite", target, source=pinned, step=step)
    # The progress is in the token, so that a repeated request gets the same answer.
    return request.reply(progress | {"rewriteToken": f"{session.id}-{done}"})


async def compose_object(request: Request) -> Reply:
    given = await request.json()
    entries = expect(given.get("sourceObjects"), list, "sourceObjects")
    if not entries:
        raise required("sourceObjects")
    if len(entries) > _MAX_COMPOSE_SOURCES:
        raise invalid(
            f"The number of source components provided ({len(entries)}) exceeds the maximum "
            f"({_MAX_COMPOSE_SOURCES})."
        )
    wanted = [_compose_source(expect(entry, dict, "sourceObjects") or {}) for entry in entries]
    consume = parse_bool(given.get("deleteSourceObjects"), "deleteSourceObjects")
    if consume:
        request.controls.access.require("objects.delete")
        consume = not request.has_quirk("keep_compose_sources")
    destination = expect(given.get("destination"), dict, "destination") or {}
    fields = new_object_fields(destination | {"kmsKeyName": request.query.get("kmsKeyName")})
    fields |= object_acl(request, destination, request.query.get("destinationPredefinedAcl"))
    asked = request.conditions()
    conditions = Conditions(asked.generation, asked.metageneration)
    objects = request.store.objects
    sources = [_find_component(request, *source) for source in wanted]
    count = sum(source.resource.get("componentCount", 1) for source in sources)
    if count > _OLD_COMPONENT_LIMIT and request.has_quirk("component_limit"):
        raise invalid(f"An object can have {_OLD_COMPONENT_LIMIT} components at most.")
    target = Target(request.bucket, request.name, fields, conditions)
    return object_reply(request, objects.compose(sources, target, consume=consume))


def _compose_source(entry: Json) -> tuple[str, int | None, Conditions]:
    name = expect(entry.get("name"), str, "sourceObjects.name")
    if not name:
        raise required("sourceObjects.name")
    generation = parse_int(entry.get("generation"), "generation")
    preconditions = expect(entry.get("objectPreconditions"), dict, "objectPreconditions") or {}
    match = parse_int(preconditions.get("ifGenerationMatch"), "ifGenerationMatch")
    return name, generation, Conditions(match)


def _find_component(
    request: Request, name: str, generation: int | None, conditions: Conditions
) -> StoredObject:
    objects = request.store.objects
    if request.has_quirk("ignore_generations"):
        generation = None
    # A failed condition wins over a generation that is gone.
    if found := objects.find(request.bucket, name, generation) or objects.find(
        request.bucket, name
    ):
        conditions.check(found.resource)
    return objects.get(request.bucket, name, generation, conditions)


def _source(request: Request) -> StoredObject:
    return request.store.objects.get(
        request.source_bucket,
        request.source_name,
        request.number("sourceGeneration"),
        request.conditions("ifSource"),
    )


def _copy_target(request: Request, source: StoredObject, given: Json) -> Target:
    fields = new_object_fields(given) if given else copied_fields(source)
    fields |= object_acl(request, given, request.query.get("destinationPredefinedAcl"))
    if key := request.query.get("destinationKmsKeyName"):
        fields["kmsKeyName"] = key
    return Target(request.bucket, request.name, fields, request.conditions())


def _moves_bytes(request: Request, source: StoredObject, target: Target) -> bool:
    """Whether GCS would need several calls: only across locations or storage classes."""
    origin = request.store.buckets.get(request.source_bucket)
    destination = request.store.buckets.get(target.bucket)
    storage_class = target.fields.get("storageClass", destination["storageClass"])
    return bool(
        origin["location"] != destination["location"]
        or storage_class != source.resource["storageClass"]
    )


def _resume_rewrite(request: Request, token: str) -> tuple[Session, int]:
    session_id, _, progress = token.partition("-")
    done = parse_int(progress, "rewriteToken") or 0
    session = request.store.sessions.find("rewrite", session_id)
    if not session:
        raise ApiError(410, "The rewrite token has expired.")
    step = request.number("maxBytesRewrittenPerCall")
    if (
        session.state["source"][:2] != [request.source_bucket, request.source_name]
        or (session.target.bucket, session.target.name) != (request.bucket, request.name)
        or (step and step != session.state["step"])
    ):
        raise invalid("The request differs from the one that the rewrite token was given for.")
    return session, done
