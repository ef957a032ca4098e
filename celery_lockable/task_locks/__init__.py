"""Task locks, which decide whether a call is a duplicate. ``claims.lua`` describes how they are stored."""
