"""TensorFlow's bundles, V1 tables and state files."""
