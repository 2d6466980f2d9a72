"""The supplementary material: a static site with the sources and records, in one zip file."""
