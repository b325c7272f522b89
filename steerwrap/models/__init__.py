"""What steerwrap knows about a model: where its blocks are, and how to run it without disturbing it."""
