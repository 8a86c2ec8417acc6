-- Queries on a synthetic log of page views, in the manner of ClickBench but not its data or its queries.
CREATE VIEW draws AS
SELECT value AS n, value * 2654435761 % 4294967291 AS a, (value * 40503 + 17) % 2147483647 * 48271 % 2147483647 AS b
FROM range(100000000);

CREATE TABLE views AS
SELECT a * 1000003 + n AS view_id,
       CAST(power(b % 100003 / 100003.0, 3) * 6000 AS INT) AS site,
       CAST(power(a % 10000019 / 10000019.0, 2) * 15000000 AS BIGINT) * 614889782588 AS visitor,
       to_timestamp(1767225600 + n / 40) AS seen_at,
       CAST(to_timestamp(1767225600 + n / 40) AS DATE) AS day,
       CAST(power(b % 9973 / 9973.0, 4) * 3000 AS INT) AS region,
       CAST(CASE WHEN a % 150 = 0 THEN b % 18 + 1 ELSE 0 END AS SMALLINT) AS ad_network,
       CAST(320 + b % 14 * 160 AS SMALLINT) AS width,
       a % 11 = 0 AS is_reload,
       CASE WHEN b % 17 = 0 THEN concat('model ', a % 160) ELSE '' END AS phone,
       CASE WHEN a % 8 = 0 THEN concat('how to ', CAST(power(b % 1000003 / 1000003.0, 2) * 4000000 AS INT)) ELSE '' END AS phrase,
       concat('https://site', b % 997, '.example/', CAST(power(a % 1000003 / 1000003.0, 3) * 20000 AS INT)) AS url,
       CASE WHEN b % 10 > 0 THEN exp(a % 1000 / 140.0) END AS load_ms
FROM draws;

SELECT * FROM bwd_decompose('views');

-- Views with an ad
SELECT count(*) FROM views WHERE ad_network > 0 /* vary */;

-- Totals
SELECT sum(ad_network + 1 /* vary */), count(*), avg(width) FROM views;

-- Distinct visitors
SELECT count(DISTINCT visitor) FROM views WHERE region < 2000 /* vary */;

-- Top regions
SELECT region, count(*) AS n, avg(load_ms) FROM views WHERE width > 320 /* vary */ GROUP BY region ORDER BY n DESC, region LIMIT 10;

-- Visitors by phone
SELECT phone, count(DISTINCT visitor) AS n FROM views WHERE phone <> '' AND site < 5000 /* vary */ GROUP BY phone ORDER BY n DESC, phone LIMIT 10;

-- Top phrases
SELECT phrase, count(*) AS n FROM views WHERE phrase <> '' AND site < 5000 /* vary */ GROUP BY phrase ORDER BY n DESC, phrase LIMIT 10;

-- Top visitors
SELECT visitor, count(*) AS n FROM views WHERE site < 5000 /* vary */ GROUP BY visitor ORDER BY n DESC, visitor LIMIT 10;

-- One view
SELECT * FROM views WHERE view_id = 2654443724307284 /* vary */;

-- URLs with a word
SELECT count(*) FROM views WHERE url LIKE '%site12' /* vary */ || '.%';

-- Earliest phrases
SELECT phrase, seen_at FROM views WHERE phrase <> '' AND site > 0 /* vary */ ORDER BY seen_at, view_id LIMIT 10;

-- First phones by name
SELECT phone, view_id FROM views WHERE phone <> '' AND site > 0 /* vary */ ORDER BY phone, view_id LIMIT 10;

-- Conditional counts
SELECT count(*) FILTER (WHERE is_reload), sum(CASE WHEN width > 1000 /* vary */ THEN 1 ELSE 0 END),
       avg(load_ms) FILTER (WHERE phone = '') FROM views;

-- A site's top pages
SELECT url, count(*) AS n FROM views WHERE site = 2 /* vary */ AND day <= DATE '2026-01-20' AND NOT is_reload
GROUP BY url ORDER BY n DESC, url LIMIT 10;

-- A site's views by minute
SELECT date_trunc('minute', seen_at) AS minute, count(*) FROM views WHERE site = 2 /* vary */ AND day = DATE '2026-01-01'
GROUP BY minute ORDER BY minute LIMIT 10;

-- Views by hour
SELECT extract(hour FROM seen_at) AS hour, count(*), max(load_ms) FROM views WHERE site < 5000 /* vary */ GROUP BY hour ORDER BY hour;

-- A sample by key
SELECT count(*), avg(width) FROM views WHERE visitor % 100 = 7 /* vary */;

-- Median load time
SELECT median(load_ms) FROM views WHERE region < 50 /* vary */;
