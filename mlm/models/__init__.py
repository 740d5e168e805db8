"""One encoder, whose options cover the whole BERT family.

Shapes in names: B batch, L length, T selected positions, D width, H heads, K head width, V vocabulary.
"""
