-- Range counts that keep about a tenth of 2^30 skewed values, with 12 bits on the device.
CREATE VIEW noise AS
SELECT id, (x ^ (x >> 29)) * 4354685564936845355 AS p, (x ^ (x >> 31)) * 7723592293110705685 AS q
FROM (SELECT id, (x ^ (x >> 32)) * 2685821657736338717 AS x
      FROM (SELECT value AS id, value * 7046029254386353131 AS x FROM range(1073741824)));
CREATE VIEW draws AS
SELECT id, p, (((p >> 11) & 9007199254740991) + 0.5) / 9007199254740992.0 AS x,
       CAST((q >> 48) + ((q >> 32) & 65535) + ((q >> 16) & 65535) - 65535 AS DOUBLE) / 32768 AS bell
FROM noise;
CREATE TABLE s AS
SELECT CAST(p >> 32 AS INT) AS uniform,
       CAST(CASE WHEN id % 100003 = 7 THEN 2147483647 ELSE (p >> 40) & 1048575 END AS INT) AS sentinel,
       CAST(exp(x * 20.7) AS INT) AS zipf,
       CAST(exp(11 + 2.5 * bell) AS INT) AS log_normal,
       CASE WHEN id % 100003 = 7 THEN 0 ELSE 1013 + x END AS narrow_band
FROM draws;

SELECT * FROM bwd_decompose('s', '*=12');
-- uniform
SELECT count(*) FROM s WHERE uniform BETWEEN 123456789 /* vary */ AND 552953518;
-- one sentinel stretches the range
SELECT count(*) FROM s WHERE sentinel BETWEEN 400001 /* vary */ AND 504858;
-- Zipf
SELECT count(*) FROM s WHERE zipf BETWEEN 3001 /* vary */ AND 24000;
-- log-normal
SELECT count(*) FROM s WHERE log_normal BETWEEN 60001 /* vary */ AND 115000;
-- doubles in a narrow band
SELECT count(*) FROM s WHERE narrow_band BETWEEN 1013.40001 /* vary */ AND 1013.5;
DROP TABLE s;

CREATE TABLE sorted AS SELECT CAST(value AS INT) AS a FROM range(1073741824);
SELECT * FROM bwd_decompose('sorted', '*=12');
-- sorted, a tenth of the rows
SELECT count(*) FROM sorted WHERE a BETWEEN 123456789 /* vary */ AND 230830971;
-- sorted, a thousand rows
SELECT count(*) FROM sorted WHERE a BETWEEN 123456789 /* vary */ AND 123457789;
