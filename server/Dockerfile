# Build from the repository's root: docker build -f server/Dockerfile -t tffs-emulator .
FROM python:3.12-slim

WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY tffs tffs
COPY server/tffs_emulator server/tffs_emulator
# The emulator needs few of the library's dependencies, so they are named and the rest left out.
RUN pip install --no-cache-dir "aiohttp>=3.11" "cachetools>=5.5" "click>=8.2" "cryptography>=42" "fastcrc>=0.5" \
    && pip install --no-cache-dir --no-deps .

# Some setups replace the entry point and call fake-gcs-server by name.
RUN ln -s /usr/local/bin/tffs-emulator /bin/fake-gcs-server
# It runs as root, like fake-gcs-server, to read mounts that are private to their owner.
# Any other --user can still write here.
RUN install -d -m 1777 /storage
WORKDIR /

# Variables, so that they outlast a replaced entry point and any flag overrides them.
ENV FAKE_GCS_HOST=0.0.0.0 FAKE_GCS_FILESYSTEM_ROOT=/storage
# For the health check. /dev/shm is writable even when the root filesystem is not.
ENV TFFS_EMULATOR_URL_FILE=/dev/shm/tffs-emulator.url
VOLUME /storage
EXPOSE 4443
HEALTHCHECK --interval=5s --timeout=5s --start-period=30s CMD ["python", "-m", "tffs_emulator.healthcheck"]
ENTRYPOINT ["tffs-emulator", "-data", "/data"]
