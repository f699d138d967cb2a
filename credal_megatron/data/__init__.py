"""From files to batches: readers, tokenizers, token files, packing and sampling."""
