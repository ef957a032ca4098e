-- Make a write that changes nothing, to learn whether Redis takes writes. Returns nil.
--include even_if_full
local unused = KEYS[1]

even_if_full(unused)
