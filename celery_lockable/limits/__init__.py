"""The limits that can hold a call back, as callers and workers apply them. ``protocol`` says what they all offer."""
