// Fetches the approximations of the rows that `approximate` listed: one word for each record and
// field, stored field by field after the records. Neighbouring work items read the same words of a
// plane, so the cache serves most of them.

KERNEL gather(global const uint *restrict planes, global const uint *restrict program, global uint *out,
              uint spans_at, uint span_count, uint header_at, uint dense_rows, uint records_at,
              uint record_count, uint field_count) {
  EACH_TILE(walk) {
    uint2 entry = ((global const uint2 *)(out + header_at + sizeof(Header) / 4))[walk.tile];
    if (entry.y > dense_rows) continue;
    Span span = *walk.span;
    for (uint job = get_local_id(0); job < entry.y * field_count; job += GROUP) {
      uint index = job / entry.y, record_at = records_at + entry.x + job % entry.y;
      global const Field *field = AT(Field, span.fields_at) + index;
      uint row = out[record_at] % (1 << ROW_BITS);
      out[record_at + (index + 1) * record_count] = read_row(planes + field->planes_at, span.stride, field->count, row);
    }
  }
}
