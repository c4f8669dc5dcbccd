-- Takes all rights on the store's tables from PUBLIC, and from the roles that Supabase and other
-- PostgREST hosts give to every visitor. It changes no table, and so adds no schema version:
-- `migrate` applies it each time. It does nothing for a user that does not own the tables.

DO $$
DECLARE
    granted record;
BEGIN
    FOR granted IN
        SELECT DISTINCT own.oid::regclass AS relation,
               coalesce(quote_ident(who.rolname), 'PUBLIC') AS grantee
        FROM pg_class own
        CROSS JOIN aclexplode(own.relacl) given
        LEFT JOIN pg_roles who ON who.oid = given.grantee
        WHERE own.oid IN (to_regclass('idempotent_records'), to_regclass('idempotent_index'),
                          to_regclass('idempotent_schema'))
          AND (given.grantee = 0 OR who.rolname IN ('anon', 'authenticated'))
          AND given.grantee <> own.relowner
          AND pg_has_role(own.relowner, 'USAGE')
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM %s CASCADE', granted.relation, granted.grantee);
    END LOOP;
END
$$;
