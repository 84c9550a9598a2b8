-- A suite. It is `official` if its shards have the published md5s.
SELECT
    suite, name, version,
    n_episodes::BIGINT AS n_episodes,
    license::VARCHAR AS license,
    doi::VARCHAR AS doi,
    fingerprint, official,
    caveats::VARCHAR[] AS caveats,
    path
FROM stored.suites
