"""A sharded checkpoint format that any layout can read, and the initial weights in the same terms."""
