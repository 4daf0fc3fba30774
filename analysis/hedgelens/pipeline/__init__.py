"""The study context and stage graph, and what runs, verifies and prunes a study."""
