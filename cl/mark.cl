// Sets a bit of a bitmap for the key of each row that `approximate` marked in its masks.
// A span's first field gives that bit's number. Keys mostly come in order, so that one atomic write serves many.

KERNEL mark(global const uint *restrict planes, global const uint *restrict program, global uint *out,
            uint spans_at, uint span_count, uint masks_at, uint bitmap_at) {
  EACH_TILE(walk) {
    const Span span = *walk.span;
    global const Field *field = AT(Field, span.fields_at);
    for (uint index = get_local_id(0); index < TILE_WORDS; index += GROUP) {
      const uint rows = program[masks_at + walk.tile * TILE_WORDS + index];
      if (!rows) continue;
      uint codes[32], current = 0, bits = 0;
      load_planes(codes, 0, 0, 32, planes, field, span.stride, first_row_of(walk.tile, span) / 32 + index);
      transpose(codes);
      EACH_ROW for (int row = 0; row < 32; row++) {
        if (!(rows >> row & 1)) continue;
        const ulong bit = field->offset + codes[row] * field->scale;
        if (bits && bit / 32 != current) atomic_or(out + bitmap_at + current, bits), bits = 0;
        current = bit / 32;
        bits |= 1u << (uint)bit % 32;
      }
      atomic_or(out + bitmap_at + current, bits);
    }
  }
}
