# docker compose up --wait, then STORAGE_EMULATOR_HOST=http://127.0.0.1:4443
services:
  gcs:
    image: tffs-emulator
    pull_policy: build
    build:
      context: .
      dockerfile: server/Dockerfile
    command: ["-scheme", "http"]
    ports:
      - "127.0.0.1:4443:4443"
    volumes:
      - storage:/storage

volumes:
  storage:
