-- Aggregates and top-k on 2^30 rows.
CREATE VIEW noise AS
SELECT id, (x ^ (x >> 29)) * 4354685564936845355 AS p, (x ^ (x >> 31)) * 7723592293110705685 AS q
FROM (SELECT id, (x ^ (x >> 32)) * 2685821657736338717 AS x
      FROM (SELECT value AS id, value * 7046029254386353131 AS x FROM range(1073741824)));
CREATE TABLE u AS
SELECT CAST(p >> 32 AS INT) AS a, CAST((q >> 40) & 16777215 AS INT) AS b,
       CAST(((p >> 4) & 268435455) % 1000 AS INT) AS thousand, CAST(((q >> 8) & 4294967295) % 1000000 AS INT) AS million
FROM noise;

SELECT * FROM bwd_decompose('u');
-- filtered sum
SELECT sum(b) FROM u WHERE a BETWEEN 123456789 /* vary */ AND 552953518 /* vary */;
-- 1,000 groups
SELECT thousand, count(*), sum(b) FROM u WHERE a > -2100000001 /* vary */ GROUP BY thousand;
-- a million groups
SELECT million, count(*), sum(b) FROM u WHERE a > -2100000001 /* vary */ GROUP BY million;
-- top 100
SELECT a, b FROM u ORDER BY a DESC, b LIMIT 100 /* vary */;
-- filtered maximum
SELECT max(a) FROM u WHERE b < 1000001 /* vary */;
