"""From the user's files to samples by position, without torch.

`prepare` lists and checks the files, tokenizes text into the cache and writes an index of shards.
`corpus` opens that index in every rank.
"""
