"""The local back end, for Hugging Face models. docs/architecture.md describes its design."""
