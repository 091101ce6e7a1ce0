-- Every change is one CALL that commits by itself. The server then never waits for a client while
-- it holds a lock, not even for the protocol's closing Sync, so a frozen replica blocks nobody.

CREATE SEQUENCE {schema}.fences;

CREATE TABLE {schema}.leases (
    name    text COLLATE "C" PRIMARY KEY,
    holder  text NOT NULL,
    fence   bigint NOT NULL,
    expires timestamptz NOT NULL
);

-- State records and transcripts are both lists of lines. Writers lock the row of the first line.
CREATE TABLE {schema}.records (
    store      text COLLATE "C",
    key        text COLLATE "C",
    first_line text NOT NULL,
    PRIMARY KEY (store, key)
);

CREATE TABLE {schema}.later_lines (
    store    text COLLATE "C",
    key      text COLLATE "C",
    position bigint GENERATED ALWAYS AS IDENTITY,
    line     text NOT NULL,
    PRIMARY KEY (store, key, position),
    FOREIGN KEY (store, key) REFERENCES {schema}.records ON DELETE CASCADE
);

-- Keeps a repeated import from bringing back what was deleted since, such as a decided approval.
CREATE TABLE {schema}.imported (
    store text COLLATE "C",
    key   text COLLATE "C",
    PRIMARY KEY (store, key)
);

CREATE PROCEDURE {schema}.acquire_lease(
    _name text, _holder text, _seconds float8, INOUT _fence bigint, INOUT _held_by text
) LANGUAGE plpgsql AS $$
BEGIN
    LOOP
        DELETE FROM {schema}.leases WHERE name = _name AND expires <= clock_timestamp();
        INSERT INTO {schema}.leases
            VALUES (_name, _holder, 0, clock_timestamp() + make_interval(secs => _seconds))
            ON CONFLICT DO NOTHING;
        IF FOUND THEN
            -- Drawn only once the row is ours, or a slow racer could get in with an older number.
            UPDATE {schema}.leases SET fence = nextval('{schema}.fences') WHERE name = _name
                RETURNING fence INTO _fence;
            EXIT;
        END IF;
        SELECT holder INTO _held_by FROM {schema}.leases WHERE name = _name;
        EXIT WHEN FOUND;
    END LOOP;
    -- Now and then, clear away what dead replicas left.
    IF _fence % 64 = 0 THEN
        DELETE FROM {schema}.leases WHERE name IN (
            SELECT name FROM {schema}.leases WHERE expires <= now() FOR UPDATE SKIP LOCKED
        );
    END IF;
    COMMIT;
END $$;

CREATE PROCEDURE {schema}.renew_lease(_name text, _fence bigint, _seconds float8, INOUT _done bool)
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE {schema}.leases SET expires = clock_timestamp() + make_interval(secs => _seconds)
        WHERE name = _name AND fence = _fence AND expires > clock_timestamp();
    _done := FOUND;
    COMMIT;
END $$;

CREATE PROCEDURE {schema}.release_lease(_name text, _fence bigint) LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM {schema}.leases WHERE name = _name AND fence = _fence;
    COMMIT;
END $$;

CREATE PROCEDURE {schema}.write_record(
    _lease text, _fence bigint, _store text, _key text, _change text, _lines text[],
    INOUT _done bool
) LANGUAGE plpgsql AS $$
DECLARE
    _later text[] := _lines[2:];
BEGIN
    _done := false;
    IF _lease IS NOT NULL THEN
        -- This lock lets a renewal through, and makes a takeover wait for the commit below.
        PERFORM FROM {schema}.leases
            WHERE name = _lease AND fence = _fence AND expires > clock_timestamp() FOR KEY SHARE;
        IF NOT FOUND THEN
            RETURN;
        END IF;
    END IF;
    _done := true;
    CASE _change
    WHEN 'replace' THEN
        INSERT INTO {schema}.records VALUES (_store, _key, _lines[1])
            ON CONFLICT (store, key) DO UPDATE SET first_line = excluded.first_line;
        DELETE FROM {schema}.later_lines WHERE store = _store AND key = _key;
    WHEN 'append' THEN
        -- A new record gets all the lines. One that exists is locked, and gets the last.
        INSERT INTO {schema}.records VALUES (_store, _key, _lines[1])
            ON CONFLICT (store, key) DO UPDATE SET first_line = '' WHERE false;
        IF NOT FOUND THEN
            _later := _lines[cardinality(_lines):];
        END IF;
    WHEN 'import' THEN
        INSERT INTO {schema}.imported VALUES (_store, _key) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            INSERT INTO {schema}.records VALUES (_store, _key, _lines[1]) ON CONFLICT DO NOTHING;
        END IF;
        _done := FOUND;
    WHEN 'delete' THEN
        DELETE FROM {schema}.records WHERE store = _store AND key = _key;
    END CASE;
    IF _done AND cardinality(_later) > 0 THEN
        INSERT INTO {schema}.later_lines (store, key, line)
            SELECT _store, _key, line FROM unnest(_later) WITH ORDINALITY AS given (line, place)
            ORDER BY place;
    END IF;
    COMMIT;
END $$;
