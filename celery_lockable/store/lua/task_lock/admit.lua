-- A caller takes the lock, unless it is held.
-- Result: nothing if admitted, else the holder's id, ms left, task and ticket, and its result's ms left if known
--include task_admission
return admit()
