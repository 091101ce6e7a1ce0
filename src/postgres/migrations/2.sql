-- No table changes. The records have a new format, so an older release must not connect.
SELECT 1;
