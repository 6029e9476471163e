"""The gcs_emulator fixture."""
