-- Range filters on 2^30 uniform random 32-bit values.
CREATE VIEW noise AS
SELECT id, (x ^ (x >> 29)) * 4354685564936845355 AS p, (x ^ (x >> 31)) * 7723592293110705685 AS q
FROM (SELECT id, (x ^ (x >> 32)) * 2685821657736338717 AS x
      FROM (SELECT value AS id, value * 7046029254386353131 AS x FROM range(1073741824)));
CREATE TABLE u AS SELECT CAST(p >> 32 AS INT) AS a, CAST(q >> 32 AS INT) AS b FROM noise;

SELECT * FROM bwd_decompose('u');
-- range count, all bits
SELECT count(*) FROM u WHERE a BETWEEN 123456789 /* vary */ AND 552953518 /* vary */;
-- two columns of 0.01%, all bits
SELECT a, b FROM u WHERE a BETWEEN 123456789 /* vary */ AND 123886285 /* vary */;
-- two columns of 1%, all bits
SELECT a, b FROM u WHERE a BETWEEN 123456789 /* vary */ AND 166406461 /* vary */;
-- two columns of 50%, all bits
SELECT a, b FROM u WHERE a BETWEEN -1000000001 /* vary */ AND 1147483647 /* vary */;

SELECT * FROM bwd_decompose('u', '*=12');
-- range count, 12 bits
SELECT count(*) FROM u WHERE a BETWEEN 123456789 /* vary */ AND 552953518 /* vary */;
-- two columns of 0.01%, 12 bits
SELECT a, b FROM u WHERE a BETWEEN 123456789 /* vary */ AND 123886285 /* vary */;
-- two columns of 1%, 12 bits
SELECT a, b FROM u WHERE a BETWEEN 123456789 /* vary */ AND 166406461 /* vary */;

SELECT * FROM bwd_decompose('u', '*=8');
-- range count, 8 bits
SELECT count(*) FROM u WHERE a BETWEEN 123456789 /* vary */ AND 552953518 /* vary */;

SET bwd.devices = 'none';
-- range count, no device
SELECT count(*) FROM u WHERE a BETWEEN 123456789 /* vary */ AND 552953518 /* vary */;
